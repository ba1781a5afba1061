"""What all layers have in common."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from node_runtime.kv_cache.spec import CacheLayer
    from node_runtime.models.loader import WeightLoader


class Layer:
    """By default each method visits the attributes that are layers. One with weights overrides them."""

    # Whether it reads values on the host, which a graph cannot capture. It is known once it is loaded.
    may_wait_for_device = False

    def load(self, loader: WeightLoader) -> None:
        for layer in self._sublayers():
            layer.load(loader)

    def weight_bytes(self, loader: WeightLoader) -> int:
        """The size that its matrices will have. Norms, biases and scales are too small to count."""
        return sum(layer.weight_bytes(loader) for layer in self._sublayers())

    def kind(self) -> Hashable:
        """Equal for two loaded layers of a model if they run the same GEMM kernels."""
        return type(self), *(layer.kind() for layer in self._sublayers())

    def cache_layers(self) -> list[CacheLayer]:
        """What it keeps in the KV pool. The model numbers them."""
        return [each for layer in self._sublayers() for each in layer.cache_layers()]

    def walk(self) -> Iterator[Layer]:
        """This layer, and all that are inside it."""
        yield self
        for layer in self._sublayers():
            yield from layer.walk()

    def _sublayers(self) -> list[Layer]:
        return [each for each in vars(self).values() if isinstance(each, Layer)]
