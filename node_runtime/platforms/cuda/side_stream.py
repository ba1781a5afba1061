"""Lets a CUDA graph run two chains of kernels beside each other."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# The kernels of a larger step each fill the device.
_MOST_OVERLAPPED_TOKENS = 256


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def side_by_side(device: torch.device, wanted: bool) -> Iterator[contextlib.AbstractContextManager[object]]:
    """Gives a context whose kernels run beside the block's others. Outside a graph, they run in turn.

    The side stream reuses its memory only after it has waited for the main stream again, so what it made may
    be used and freed on the main stream.
    """
    if not (wanted and device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        yield contextlib.nullcontext()
        return
    main, side = torch.cuda.current_stream(), _side_stream(device)
    side.wait_stream(main)
    yield torch.cuda.stream(side)
    main.wait_stream(side)


def overlapped(
    states: Tensor, first: Callable[[Tensor], Tensor], second: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    with side_by_side(states.device, len(states) <= _MOST_OVERLAPPED_TOKENS) as beside:
        first_result = first(states)
        with beside:
            return first_result, second(states)
