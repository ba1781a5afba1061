"""Lets Triton's interpreter check the types of `a + b` once for each pair of them, and not at every call.

The first call with a pair takes Triton's own way. Later ones go straight to NumPy, if that gave the same.
"""

import numpy as np
from triton.language import core
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
# NumPy computes with these as Triton does. It lacks the narrow floats, and its booleans do not wrap around.
_PLAIN = {"int32", "int64", "uint32", "uint64", "fp32"}
_BITWISE = ("and", "or", "xor")


def _shortcut(name, left, right):
    """A function of the two operands' arrays, or None if these types have none."""
    kinds = [each.dtype for each in (left, right) if type(each) is core.tensor]
    moves_pointer = name == "add" and left.dtype.is_ptr()
    plain = _PLAIN | {"int1"} if name in _BITWISE else _PLAIN
    if any(kind.name not in plain for kind in kinds[moves_pointer:]):
        return None
    _, promoted = interpreter_semantic.binary_op_type_checking_impl(left, right, moves_pointer)
    dtype, operation = promoted.handle.data.dtype, _OPERATORS[name]
    constant = None if len(kinds) == 2 else promoted.handle.data.flat[:1]

    def operand(other):
        return other.handle.data if constant is None else constant

    if moves_pointer:
        width = max(1, left.dtype.element_ty.primitive_bitwidth // 8)
        return lambda data, other: data + width * operand(other).astype(np.uint64)
    return lambda data, other: operation(
        data.astype(dtype, copy=False), operand(other).astype(dtype, copy=False)
    )


def _quick(name):
    checked, known = getattr(core.tensor, f"__{name}__"), {}

    def operate(self, other, _semantic=None):
        if type(other) is core.constexpr:
            other = other.value
        if type(other) is core.tensor:
            key = self.type.name, self.handle.data.dtype, other.type.name, other.handle.data.dtype
        elif type(other) in (int, float):
            key = self.type.name, self.handle.data.dtype, repr(other)
        else:
            return checked(self, other, _semantic=interpreter_semantic)
        if found := known.get(key):
            compute, scalar, whole = found
            return core.tensor(TensorHandle(compute(self.handle.data, other), scalar), whole)
        result = checked(self, other, _semantic=interpreter_semantic)
        if key not in known:
            compute = _shortcut(name, self, other)
            agrees = compute and _is_same(compute(self.handle.data, other), result.handle.data)
            known[key] = agrees and (compute, result.handle.dtype, result.type)
        return result

    return operate


def _is_same(ours, theirs):
    return (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())


def shorten_operators():
    for name in _OPERATORS:
        setattr(core.tensor, f"__{name}__", _quick(name))
