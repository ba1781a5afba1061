"""Tensors on "npu": each hides a CPU tensor, which only a copy brings to the host."""

import functools
import threading
import time
import weakref

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_npu import state
from torch_npu.state import require

aten = torch.ops.aten
_WAITS = (aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default)
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_library = torch.library.Library("aten", "IMPL")
_torch_empty = torch.empty


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, hidden, device):
        require(hidden.dtype != torch.float64, "an NPU has no float64")
        require(hidden.itemsize > 1 or not hidden.is_floating_point(), "an NPU has no 8-bit floats")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, hidden.shape, hidden.stride(), hidden.storage_offset(), dtype=hidden.dtype, device=device
        )
        tensor.hidden = hidden
        _count(hidden.untyped_storage())
        return tensor

    def __repr__(self):
        return f"NpuTensor({self.hidden!r})"

    def tolist(self):
        require(not state.thread.graph, "a capture cannot wait for a value")
        return self.hidden.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        options = dict(options or {})
        state.aten_calls.add(function)
        if function is aten.copy_.default and not all(isinstance(each, cls) for each in arguments[:2]):
            return _copy_across(*arguments, **options)
        require(not (state.thread.graph and function in _WAITS), "a capture cannot wait for a value")
        device = device_of(arguments)
        if target := options.pop("device", None):
            if target.type == "cpu":
                return function(*unwrap(arguments), **options)
            device = _indexed(target)
        options.pop("pin_memory", None)
        if function.is_view:
            return wrap(function(*unwrap(arguments), **options), device)
        schema, name = function._schema, function.name()
        if function in _PRODUCTS and len(arguments[-2]) > 2:
            function = functools.partial(_in_float32, function)
        if schema.is_mutable:
            launch(name, function, arguments, options, device, in_place=True)
            return arguments[0]
        return launch(name, function, arguments, options, device)


def launch(name, function, arguments, options, device, in_place=False):
    """Runs a function of CPU tensors now, or adds it to the graph that is being captured."""
    require(
        not state.jit_compile, "each new shape would be compiled: call set_compile_mode(jit_compile=False)"
    )
    if state.launches is not None:
        state.launches.append((name, threading.get_native_id(), time.time_ns()))
    arguments, options = unwrap(arguments), {name: unwrap(value) for name, value in options.items()}
    graph = state.thread.graph
    result = None if graph and in_place else function(*arguments, **options)
    if graph:
        graph.add(name, function, arguments, options, result)
    return None if in_place else wrap(result, device)


def device_of(arguments):
    tensors = list(_tensors_in(arguments))
    devices = {each.device for each in tensors if each.dim() or isinstance(each, NpuTensor)}
    require(len(devices) == 1, f"an operator's tensors must be on one NPU, not on {devices}")
    require((device := devices.pop()).type == "npu", "an operator's tensors must be on an NPU")
    return device


def unwrap(value):
    if isinstance(value, NpuTensor):
        return value.hidden
    return [unwrap(each) for each in value] if isinstance(value, list | tuple) else value


def wrap(value, device):
    if isinstance(value, torch.Tensor):
        return NpuTensor(value, device)
    return type(value)(wrap(each, device) for each in value) if isinstance(value, list | tuple) else value


def poison(tensor):
    """All ones is NaN, or -1."""
    if tensor.is_floating_point():
        return tensor.fill_(torch.nan)
    return tensor.fill_(255 if tensor.dtype == torch.uint8 else -1)


def register_device(module):
    _setup_privateuseone_for_python_backend("npu", module)
    for name in ("empty.memory_format", "empty_strided", "arange"):
        _library.impl(name, _factory(functools.reduce(getattr, name.split("."), aten)), "PrivateUse1")
    # A backend written in Python cannot give torch an allocator for pinned memory.
    torch.empty = _empty
    torch.Tensor.is_pinned = lambda tensor: hasattr(tensor.untyped_storage(), "pinned")


def _factory(function):
    def make(*arguments, dtype=None, device, **ignored):
        made = function(*arguments, dtype=dtype)
        return NpuTensor(made if function is aten.arange else poison(made), _indexed(device))

    return make


def _empty(*size, pin_memory=False, **options):
    tensor = _torch_empty(*size, **options)
    if pin_memory:
        require(state.thread.device is not None, "pinning memory needs set_device on this thread")
        tensor.untyped_storage().pinned = True
    return tensor


def _copy_across(target, source, non_blocking=False):
    from torch_npu import npu

    require(not state.thread.graph, "a capture cannot copy to or from the host")
    host, device = (source, target.device) if isinstance(target, NpuTensor) else (target, source.device)
    if not non_blocking:
        unwrap(target).copy_(unwrap(source))
        return target
    require(host.is_pinned(), "a copy overlaps the host's work only if its host memory is pinned")
    require(target.dtype == source.dtype and host.is_contiguous(), "such a copy would wait for the device")
    sent = unwrap(source).clone()
    if host is source:
        target.hidden.copy_(sent)
        npu.current_stream(device).later(
            lambda: require(_same_bytes(sent, source), "host memory changed before its copy was waited for")
        )
    else:
        poison(target)
        npu.current_stream(device).later(lambda: target.copy_(sent))
    return target


def _same_bytes(first, second):
    return first.flatten().view(torch.uint8).equal(second.flatten().view(torch.uint8))


def _in_float32(product, *matrices):
    """An NPU sums in float32 too, and a CPU is many times faster at it."""
    return product(*(matrix.float() for matrix in matrices)).to(matrices[0].dtype)


def _indexed(device):
    return device if device.index is not None else torch.device("npu", state.thread.device or 0)


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _count(storage):
    if not hasattr(storage, "counted"):
        storage.counted = weakref.finalize(storage, _release, storage.nbytes())
        state.allocated += storage.nbytes()
        state.peak = max(state.peak, state.allocated)


def _release(size):
    state.allocated -= size
