"""Ports for tests that must name them before anything listens."""

import contextlib
import random
import socket


def free_ports(count):
    """Consecutive, and below the ports that the kernel hands out."""
    while True:
        first = random.SystemRandom().randrange(21_000, 32_000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as probes:
            for port in range(first, first + count):
                probes.enter_context(socket.create_server(("127.0.0.1", port)))
            return range(first, first + count)
