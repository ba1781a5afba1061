"""torch_npu's fused operators, computed from their documented meaning and held to their documented limits."""

import functools

import torch

from torch_npu import state, tensors
from torch_npu.state import require

HALVES = [torch.float16, torch.bfloat16]  # a case that needs exact answers adds float32


def operator(function=None, *, in_place=False):
    """Tensors in lists are left to the operator, which may take them transposed."""
    if function is None:
        return functools.partial(operator, in_place=in_place)

    @functools.wraps(function)
    def call(*arguments, **options):
        given = (*arguments, *options.values())
        device = tensors.device_of(given)
        require(
            all(each.is_contiguous() for each in given if isinstance(each, torch.Tensor)),
            f"{function.__name__} takes only contiguous tensors",
        )
        result = tensors.launch(function.__name__, function, arguments, options, device, in_place)
        if function.__name__.endswith("_"):
            result = arguments[0]
        results = 0 if result is None else len(result) if isinstance(result, tuple) else 1
        kinds = tuple(map(_kind, arguments)), tuple((name, _kind(value)) for name, value in options.items())
        state.operator_calls.add((function.__name__, *kinds, results))
        return result

    return call


def _kind(value):
    if isinstance(value, list):
        return "|".join(sorted({_kind(each) for each in value})) + "[]"
    return "Tensor" if isinstance(value, torch.Tensor) else type(value).__name__


@operator
def npu_rms_norm(self, gamma, epsilon=1e-6):
    return _rms_norm(self, gamma, epsilon)


@operator
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    require((x1.shape, x1.dtype) == (x2.shape, x2.dtype), "the addends must have one shape and dtype")
    total = x1 + x2
    return (*_rms_norm(total, gamma, epsilon), total)


def _rms_norm(states, gamma, epsilon):
    require(gamma.dtype == states.dtype, "gamma must have the input's dtype")
    require(states.dim() >= 2 and gamma.shape == states.shape[-1:], "gamma must be the input's last axis")
    inverse = (states.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (states.float() * inverse * gamma.float()).to(states.dtype), inverse


@operator
def npu_swiglu(self, dim=-1):
    require(self.shape[dim] % 2 == 0, "the axis must split in two")
    first, second = self.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(self.dtype)


@operator
def npu_geglu(self, dim=-1, approximate=1, activate_left=False):
    require(self.shape[dim] % 2 == 0, "the axis must split in two")
    gate, other = self.float().chunk(2, dim)[:: 1 if activate_left else -1]
    activated = torch.nn.functional.gelu(gate, approximate=("none", "tanh")[approximate])
    return (activated * other).to(self.dtype), activated.to(self.dtype)


@operator
def npu_clipped_swiglu(x, *, alpha=1.702, limit=7.0, bias=1.0, interleaved=True):
    require(x.dim() > 1 and x.shape[-1] % 2 == 0, "the last of several axes must split in two")
    gate, other = x.float().unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.float().chunk(2, -1)
    gate = gate.clamp(max=limit)
    return (gate * (alpha * gate).sigmoid() * (other.clamp(-limit, limit) + bias)).to(x.dtype)


@operator
def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    require(rotary_mode == "half", "only the half mode is imitated")
    require(self.dim() == 4 and self.shape[3] % 2 == 0 and self.shape[3] < 896, "the input must be BSND")
    require(max(self.shape[0], self.shape[2]) < 1000, "B and N must be below 1000")
    for factor in (r1, r2):
        require(factor.shape == (1, self.shape[1], 1, self.shape[3]), "cos and sin must be 1S1D")
        require(factor.dtype == self.dtype, "cos and sin must have the input's dtype")
        require(not (factor.abs() > 1).any(), "cos and sin must lie within [-1, 1]")
    first, second = self.float().chunk(2, -1)
    return (r1.float() * self.float() + r2.float() * torch.cat((-second, first), -1)).to(self.dtype)


@operator(in_place=True)
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    require(cache_mode in ("Norm", None), "these caches are not in the NZ layout that the mode says")
    require(slot_mapping.dtype in (torch.int32, torch.int64), "slot_mapping must be int32 or int64")
    require(key.dim() == 3 and slot_mapping.shape == key.shape[:1], "there must be a slot for each token")
    require(len(slot_mapping.unique()) == len(slot_mapping), "no slot may be named twice")
    for new, cache in ((key, key_cache), (value, value_cache)):
        require(new.dtype == cache.dtype == key.dtype, "the tokens and the caches must have one dtype")
        require(cache.dim() == 4 and cache.shape[2:] == new.shape[1:], "a cache is [block, token, head, dim]")
        slots = cache.flatten(0, 1)
        require(slot_mapping.min() >= 0 and slot_mapping.max() < len(slots), "a slot is out of range")
        slots[slot_mapping.long()] = new


@operator(in_place=True)
def npu_scatter_nd_update_(self, indices, updates):
    require(indices.dim() == 2 and indices.shape[1] == 1, "only indices into the first axis are imitated")
    require(indices.dtype in (torch.int32, torch.int64), "indices must be int32 or int64")
    require((updates.shape, updates.dtype) == ((len(indices), *self.shape[1:]), self.dtype), "wrong updates")
    require(indices.min() >= 0 and indices.max() < len(self), "an index is out of range")
    self[indices[:, 0].long()] = updates
