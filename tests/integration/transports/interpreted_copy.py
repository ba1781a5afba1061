"""Runs the copy kernel on host memory. Triton reads TRITON_INTERPRET at import, hence a process."""

import numpy as np
import torch

from node_runtime.kv_transfer.transports.cuda_copy_kernel import launch


def main():
    source = torch.randint(1, 256, (200_000,), dtype=torch.uint8)
    for start, end, length in [
        (0, 0, 0),
        (0, 16, 65536),
        (32, 0, 16391),
        (3, 16, 2500),
        (16, 5, 1),
        (0, 0, 15),
    ]:
        target, expected = torch.zeros_like(source), torch.zeros_like(source)
        rows = np.array([(start, end, length), (100_000, 150_000, 48)])
        for first, place, size in rows:
            expected[place : place + size] = source[first : first + size]
        launch(torch.from_numpy(rows + np.array([source.data_ptr(), target.data_ptr(), 0])), len(rows))
        assert torch.equal(target, expected), (start, end, length)


if __name__ == "__main__":
    main()
