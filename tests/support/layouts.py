"""Lab nodes in a parallel layout that is written as in "d2 t2 experts"."""

import asyncio
import itertools

from kvrelay_proto.v1 import admin_pb2
from node_runtime.distributed.group import RankGroup
from node_runtime.models.forward_batch import StepSize
from tests.integration.families import test_split
from tests.support.family_checks import SETTINGS
from tests.support.tensor_parallel_nodes import tensor_parallel_node, workers_on_threads
from tests.support.tiny_mixtures import MIXTURES, tiny_mixture

FLAGS = {"t": "tensor_parallel_size", "p": "pipeline_parallel_size", "d": "data_parallel_size"}


class WithImaginedReplicas(RankGroup):
    """A world of one, whose steps are padded as if other replicas had these in turn."""

    others = (StepSize(0, 0), StepSize(4, 0), StepSize(40, 2), StepSize(3, 1, avoids_graph=1))

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.exchanges_tokens, self.calls, self._others = True, [], itertools.cycle(self.others)

    def most_in_replicas(self, *numbers):
        return list(map(max, numbers, next(self._others)))


def checkpoint(name):
    return tiny_mixture(name) if name in MIXTURES else test_split.checkpoint(name)


def settings_of(layout):
    words = layout.split()
    sizes = {FLAGS[word[0]]: int(word[1:]) for word in words if word != "experts"}
    return sizes | {"enable_expert_parallel": "experts" in words}


async def node_in(lab, role, layout, workers=workers_on_threads, **settings):
    settings = SETTINGS | settings_of(layout) | settings
    node = await tensor_parallel_node(lab, role, settings.pop(FLAGS["t"], 1), workers, **settings)
    node.replicas = getattr(node, "replicas", [node])
    return node


async def pair_in(lab, name, layouts, **settings):
    lab.folder = checkpoint(name)
    await lab.start_coordinator()
    pools = zip(("prompt", "decode"), layouts, strict=True)
    if "device" in settings:  # two threads of one process cannot capture graphs at once
        return [await node_in(lab, role, layout, **settings) for role, layout in pools]
    return await asyncio.gather(*(node_in(lab, role, layout, **settings) for role, layout in pools))


async def set_role(lab, node, role):
    return await lab.admin.SetNodeRole(admin_pb2.SetNodeRoleRequest(node_id=node.info.id, role=role))


async def swap_roles(lab, source, decode):
    await set_role(lab, source, "decode")
    await set_role(lab, decode, "prompt")
