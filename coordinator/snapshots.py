"""Values that the coordinator replaces whole, such as its keys, and that every front end has a copy of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Topic(Generic[T]):
    """Names a snapshot. Its values need a form in the API servers' codec, and are never changed in place."""

    name: str


class Copies(Protocol):
    """The API servers."""

    def set(self, topic: Topic[Any], value: object) -> None: ...

    async def caught_up(self) -> None: ...


class Snapshots:
    """One process's copy. Only the coordinator's own process may set values."""

    def __init__(self) -> None:
        self.values: dict[Topic[Any], Any] = {}
        self.copies: Copies | None = None
        self._subscribers: defaultdict[Topic[Any], list[Callable[[Any], object]]] = defaultdict(list)

    def get(self, topic: Topic[T]) -> T | None:
        return self.values.get(topic)

    def subscribe(self, topic: Topic[T], take: Callable[[T], object]) -> None:
        """`take` gets each value, beginning with the current one. It must not block."""
        self._subscribers[topic].append(take)
        if topic in self.values:
            take(self.values[topic])

    def set(self, topic: Topic[T], value: T) -> None:
        """An API server has the value before it hears anything that the coordinator says later."""
        self.values[topic] = value
        for take in self._subscribers[topic]:
            take(value)
        if self.copies:
            self.copies.set(topic, value)

    async def publish(self, topic: Topic[T], value: T) -> None:
        """Like `set`, and returns when every front end has the value."""
        self.set(topic, value)
        if self.copies:
            await self.copies.caught_up()
