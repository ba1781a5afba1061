"""A real process that exports seeded random bytes. Run as a module, it is that process."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from node_runtime.kv_transfer.transports import Exporter, Region, allocate_region, connect, frames

HOST = "127.0.0.1"
ROOT = Path(__file__).parents[3]
NBYTES = 12 << 20


def contents(nbytes=NBYTES):
    return np.frombuffer(bytearray(np.random.default_rng(7).bytes(nbytes)), dtype=np.uint8)


def altered(endpoint, kind, **changes):
    return frames.encode(dataclasses.replace(frames.decode(endpoint, kind), **changes))


@contextlib.contextmanager
def frozen(exporter):
    exporter.process.send_signal(signal.SIGSTOP)
    os.waitpid(exporter.process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        exporter.process.send_signal(signal.SIGCONT)


class ExportingProcess:
    """Offers the same bytes twice: as one region ("whole"), and as three separate tensors ("parts").

    `also` names a transport to offer beside the automatic ones.
    """

    def __init__(self, device="cpu", ballast_bytes=0, wrapper=(), env=None, also=None):
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, "-m", __spec__.name, device, str(ballast_bytes), also or "auto"],
            cwd=ROOT,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.endpoints = {
            region: {name: bytes.fromhex(endpoint) for name, endpoint in endpoints.items()}
            for region, endpoints in json.loads(self.process.stdout.readline()).items()
        }

    def reader(self, local, transport="auto", region="whole", timeout=30.0):
        return contextlib.closing(connect(self.endpoints[region], HOST, local, transport, timeout))

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.returncode is None:
            self.kill()


def main():
    device, ballast_bytes = torch.device(sys.argv[1]), int(sys.argv[2])
    data = torch.from_numpy(contents())
    whole = allocate_region(NBYTES + ballast_bytes, device)
    whole.bytes[:NBYTES] = data
    parts = [
        part.to(device) if device.type == "cuda" else part.clone().share_memory_() for part in data.chunk(3)
    ]
    if device.type == "cuda":
        torch.cuda.synchronize()
    exporters = {
        name: [Exporter(region, HOST, transport) for transport in {"auto", sys.argv[3]}]
        for name, region in (("whole", whole), ("parts", Region.of(*parts)))
    }
    endpoints = {
        region: {name: endpoint.hex() for each in offers for name, endpoint in each.endpoints.items()}
        for region, offers in exporters.items()
    }
    print(json.dumps(endpoints), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
