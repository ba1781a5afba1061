"""Keeps a coordinator's copies of its LoRA adapters open, so that the next process serves the same weights.

The folders that they came from may have changed or gone. A copy is a file without a name, so it is passed as
a descriptor.
"""

from __future__ import annotations

import os
import socket
import weakref
from collections.abc import Mapping


class KeptAdapter:
    """The file is closed once no process's table has it."""

    def __init__(self, source: str, description: str, descriptor: int) -> None:
        """`source` is its path or hub name, and only a coordinator reads the `description`."""
        self.source, self.description, self.descriptor = source, description, descriptor
        weakref.finalize(self, os.close, descriptor)


class KeptAdapters:
    """Those of one process, by name. It begins with those that the process is started with."""

    def __init__(self, inherited: Mapping[str, KeptAdapter]) -> None:
        self.table = dict(inherited)
        self._own_end, self.childs_end = socket.socketpair()
        self._own_end.setblocking(False)

    def orders(self) -> dict[str, object]:
        kept = {name: (each.source, each.description, each.descriptor) for name, each in self.table.items()}
        return {"kept_adapters": kept, "adapter_socket": self.childs_end.fileno()}

    def descriptors(self) -> list[int]:
        return [self.childs_end.fileno(), *(each.descriptor for each in self.table.values())]

    def keep(self, name: str, source: str, description: str) -> None:
        """The process sends the file before it makes this call."""
        _, (descriptor,), _, _ = socket.recv_fds(self._own_end, 1, 1)
        self.table[name] = KeptAdapter(source, description, descriptor)

    def drop(self, name: str) -> None:
        self.table.pop(name, None)

    def close(self) -> None:
        """The process has gone. The table stays for the next."""
        self._own_end.close()
