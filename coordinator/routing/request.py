"""The parts of a request that routing depends on."""

from __future__ import annotations

from dataclasses import dataclass

from coordinator.routing.adapter_index import RoutedAdapter


@dataclass(frozen=True, slots=True)
class RoutingRequest:
    prompt_tokens: int
    max_tokens: int
    choices: int
    keys: list[int]  # of the prompt's full blocks that a cache may supply
    may_split: bool = True
    generated_tokens: int = 0  # over all its choices
    has_prompt_logprobs: bool = False  # then one node must compute all of it
    # If the client set no limit: the length up to the next token, since a node that holds that will do.
    least_tokens: int | None = None
    adapter: RoutedAdapter | None = None

    @property
    def needed_tokens(self) -> int:
        """The sequence length that a decode node must be able to hold."""
        return self.least_tokens or self.prompt_tokens + self.max_tokens
