"""A pytest plugin that makes Triton's interpreter build each type once. It computes nothing differently.

Left alone, the interpreter spends half of its time on the same few types and shapes, which never change.
"""

import functools

from triton.language import core, semantic
from triton.runtime import interpreter

from tests.support.kernels.quick_operators import shorten_operators


def _remember(owner, name, key_of):
    function, results = getattr(owner, name), {}

    @functools.wraps(function)
    def remembered(*arguments):
        if (key := key_of(*arguments)) not in results:
            results[key] = function(*arguments)
        return results[key]

    setattr(owner, name, remembered)


def _remember_block_types():
    build, built = core.block_type.__init__, {}

    def initialize(self, element_ty, shape):
        sizes = [each.value if type(each) is core.constexpr else each for each in shape]
        if not isinstance(shape, list | core.tuple) or any(type(each) is not int for each in sizes):
            build(self, element_ty, shape)  # which refuses it
        elif (key := (element_ty.name, *sizes)) in built:
            vars(self).update(built[key])
        else:
            build(self, element_ty, shape)
            built[key] = dict(vars(self))

    core.block_type.__init__ = initialize


def _remember_tensor_shapes():
    """Tensors of one shape share the object, which shows at once that they need no broadcast."""
    build, broadcast = core.tensor.__init__, semantic.TritonSemantic.broadcast_impl_value
    built, shapes = {}, {}

    def initialize(self, handle, type):
        if (fields := built.get(type.name)) is None:
            build(self, handle, type)
            self.shape = shapes.setdefault(tuple(each.value for each in self.shape), self.shape)
            built[type.name] = vars(self) | {"handle": None}
        else:
            vars(self).update(fields)
            self.handle = handle

    def broadcast_if_unequal(self, left, right):
        return (left, right) if left.shape is right.shape else broadcast(self, left, right)

    core.tensor.__init__ = initialize
    semantic.TritonSemantic.broadcast_impl_value = broadcast_if_unequal


def pytest_configure():
    _remember(interpreter, "_get_np_dtype", lambda dtype: dtype.name)
    _remember(core.block_type, "to_ir", lambda block, builder: block.name)
    _remember(core.block_type, "with_element_ty", lambda block, element: (block.name, element.name))
    _remember_block_types()
    _remember_tensor_shapes()
    shorten_operators()
