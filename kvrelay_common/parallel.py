"""How a node divides the model and its requests among ranks, and what each rank holds.

A node has `data` replicas, each with a scheduler and a KV cache of its own. A replica has `pipeline` stages,
which each run some of the layers, and a stage has `tensor` ranks, which each hold some of the heads.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1 import node_pb2

_REPLICA_MARK = ".dp"


def replica_id(node_id: str, replica: int) -> str:
    """The name under which a node's replica joins the cluster. The first has the node's own."""
    return f"{node_id}{_REPLICA_MARK}{replica}" if replica else node_id


def node_id_of(name: str, replica: int) -> str:
    return name.removesuffix(replica_id("", replica))


class RankPlace(NamedTuple):
    replica: int
    stage: int
    tensor_rank: int


@dataclass(frozen=True, slots=True)
class ParallelLayout:
    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    # A stage's ranks in all replicas share its experts. With this, each holds some of them whole.
    # Without it, each holds a part of every one.
    expert_parallel: bool = False
    hosts: int = 1

    @classmethod
    def from_message(cls, message: node_pb2.ParallelLayout) -> ParallelLayout:
        if not message.tensor:  # a node of one rank sends none
            return cls()
        return cls(message.tensor, message.pipeline, message.data, message.expert_parallel, message.hosts)

    def __str__(self) -> str:
        sizes = {"data": self.data, "pipeline": self.pipeline, "tensor": self.tensor}
        text = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "one rank"
        return text + " with experts" * self.expert_parallel + f" on {self.hosts} hosts" * (self.hosts > 1)

    @property
    def ranks(self) -> int:
        return self.data * self.replica_ranks

    @property
    def replica_ranks(self) -> int:
        return self.pipeline * self.tensor

    @property
    def expert_ranks(self) -> int:
        """How many ranks share one layer's experts."""
        return self.data * self.tensor

    @property
    def host_ranks(self) -> int:
        return self.ranks // self.hosts

    def place(self, rank: int) -> RankPlace:
        """A replica's first rank schedules and samples, so it is in the last stage, which has the logits."""
        replica, within = divmod(rank, self.replica_ranks)
        stages_after, tensor_rank = divmod(within, self.tensor)
        return RankPlace(replica, self.pipeline - 1 - stages_after, tensor_rank)

    def ranks_on(self, host: int) -> range:
        return range(host * self.host_ranks, (host + 1) * self.host_ranks)

    def stage_layers(self, layers: int, starts: Sequence[int] | None = None) -> list[range]:
        """Each stage's layers, as evenly as it can be if stages may begin only at the layers `starts`.

        The last stage gets no more than any other, since it also runs the head.
        """
        left = list(range(1, layers) if starts is None else filter(None, starts))
        if self.pipeline > 1 and not left:
            raise StartupError("this model cannot be cut into pipeline stages. Use tensor parallelism.")
        if len(left) < self.pipeline - 1:
            raise StartupError(f"this model's layers make at most {len(left) + 1} pipeline stages.")
        edges = [0]
        for stage in range(1, self.pipeline):
            even, choices = -(-stage * layers // self.pipeline), len(left) - (self.pipeline - 1 - stage)
            edges.append(min((abs(start - even), start) for start in left[:choices])[1])
            left = left[left.index(edges[-1]) + 1 :]
        return [range(*each) for each in itertools.pairwise([*edges, layers])]

    def own_experts(self, rank: int, count: int) -> range:
        """The experts of which the rank holds the whole or a part."""
        if not self.expert_parallel:
            return range(count)
        index = self._expert_rank(rank)
        return range(index * count // self.expert_ranks, (index + 1) * count // self.expert_ranks)

    def own_expert_features(self, rank: int, size: int) -> range:
        """The intermediate features that the rank holds of each of its experts."""
        if self.expert_parallel:
            return range(size)
        return own_features(size, self._expert_rank(rank), self.expert_ranks)

    def check_hosts(self) -> None:
        """Raises StartupError if the ranks cannot be divided among the hosts."""
        if self.ranks % self.hosts:
            raise StartupError(
                f"--nnodes is {self.hosts}, but so many hosts cannot take equal shares of a node of "
                f"{self.ranks} rank{'s' * (self.ranks > 1)}. Change it, or the parallel sizes."
            )
        if self.data > 1 and self.data % self.hosts:
            raise StartupError(
                f"--nnodes {self.hosts} with --data-parallel-size {self.data} would put one replica on "
                "several hosts, which is not supported. Make the data-parallel size 1, or a multiple of it."
            )

    def _expert_rank(self, rank: int) -> int:
        place = self.place(rank)
        return place.replica * self.tensor + place.tensor_rank


def own_features(size: int, rank: int, ranks: int) -> range:
    """A rank's part of an MLP's intermediate features.

    4-bit weights share a scale along runs of up to 32, so parts are unequal if that keeps those whole.
    """
    run = 32 if size % 32 == 0 and size >= 32 * ranks else 1
    first, last = (-(-edge * (size // run) // ranks) * run for edge in (rank, rank + 1))
    return range(first, last)
