import asyncio

from kvrelay_proto.v1.node_pb2 import NodeLoad
from node_runtime.engine.events import EventQueue


async def test_only_every_second_heartbeat_without_news_is_left_out():
    events = EventQueue()

    async def is_sent(steps):
        events.add_load(NodeLoad(steps=steps))
        taking = asyncio.ensure_future(events.take())
        await asyncio.sleep(0)
        return not taking.cancel()

    assert [await is_sent(steps) for steps in (1, 1, 1, 1, 2, 3)] == [True, False, True, False, True, True]
    events.add_cache_changes({b"k" * 32: True})
    assert await is_sent(3)
