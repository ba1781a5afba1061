"""Gives the interpreter's device a GPU's ways: two steps in flight, graphs, and memory closed to the host.

A graph is the record of one run's operations and tensors, so a replay repeats whatever the host knew then.
"""

import contextlib
import functools
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from node_runtime.platforms.cuda.shapes import padded_sizes

# Each of these makes the host wait for a GPU.
_WAITING_METHODS = ("item", "tolist", "numpy", "cpu", "__array__")
_WAITING_OPERATIONS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "equal", "bincount")


class _Watcher(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name = operation.__name__
        assert not name.lstrip("_").startswith(tuple(each.lstrip("_") for each in _WAITING_OPERATIONS)), name
        run = functools.partial(operation, *arguments, **keywords or {})
        result = run()

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(run()), strict=True):
                old.copy_(new)

        if not (operation.is_view or "empty" in name or "view" in name):
            self._device.note_launch(again)
        return result


class SimulatedGpu:
    """A mixin. `calls` counts what the host has queued, by kind."""

    pipeline_depth = 2
    uses_graphs = True

    def __init__(self, settings):
        super().__init__(settings)
        self.calls, self._recording, self._is_launching = Counter(), None, False

    def watch(self, monkeypatch):
        """From now on, a step fails if it reads a tensor on the host or waits for the device."""

        def launching(kernel, *arguments, launch=GridExecutor.__call__, **keywords):
            self.note_launch(run := functools.partial(launch, kernel, *arguments, **keywords))
            with self._on_the_device():
                run()

        def reading(tensor, *arguments, read):
            assert not self._is_launching, "the host has read a tensor while it launched a step"
            return read(tensor, *arguments)

        monkeypatch.setattr(GridExecutor, "__call__", launching)
        for name in _WAITING_METHODS:
            guarded = functools.partialmethod(reading, read=getattr(torch.Tensor, name))
            monkeypatch.setattr(torch.Tensor, name, guarded)
        self.step = self._watched_step

    def note_launch(self, again):
        if self._recording is not None:
            self._recording.append(again)
        elif self._is_launching:
            self.calls["launch"] += 1

    def padded_sizes(self, largest):
        return padded_sizes(largest)

    def capture(self, run):
        """It records at the first replay, so that the interpreter runs no graph that a test leaves unused."""
        recorded = []

        def replay():
            self.calls["replay"] += 1
            if recorded:
                with self._on_the_device():
                    for again in recorded:
                        again()
            else:
                self._recording = recorded
                run()
                self._recording = None

        return replay

    def upload(self, array, into=None):
        assert self._recording is None, "a graph cannot upload"
        self.calls["upload"] += 1
        with self._on_the_device():
            return super().upload(array.copy(), into)

    def download(self, tensor):
        with self._on_the_device():
            return super().download(tensor)

    def fence(self):
        def wait():
            assert not self._is_launching, "the host has waited for the device while it launched a step"

        return wait

    @contextlib.contextmanager
    def _watched_step(self):
        self._is_launching = True
        try:
            with _Watcher(self):
                yield
        finally:
            self._is_launching = False

    @contextlib.contextmanager
    def _on_the_device(self):
        was_launching, self._is_launching = self._is_launching, False
        with _disable_current_modes():
            yield
        self._is_launching = was_launching
