import random

from coordinator.dispatch.router import Demand, Router
from coordinator.pools.view import NodeView

KEYS = list(range(100))
LONG = Demand(prompt_tokens=1600, max_tokens=10, choices=1, keys=KEYS)


def node(epoch, **state):
    return NodeView(epoch, 16, 4096, 8, **{"unpinned_blocks": 1000, "sources": {1, 2}, **state})


def chosen(prompts, decodes, demand=LONG, split="always"):
    placement = Router(split).place(demand, prompts, decodes)
    return placement and tuple(view and view.epoch for view in (placement.prompt, placement.decode))


def test_a_cached_prefix_outweighs_a_short_queue_but_not_a_long_one():
    for queued, winner in ((1000, 2), (2000, 1)):
        assert chosen([node(1), node(2, cached_keys=set(KEYS), prefill_tokens=queued)], [node(3)]) == (
            winner,
            3,
        )


def test_only_a_leading_run_of_keys_counts():
    assert chosen([node(1, cached_keys=set(KEYS[1:])), node(2, cached_keys={0})], [node(3)]) == (2, 3)


def test_free_blocks_outweigh_a_cached_prefix_and_fewer_streams():
    full = node(3, cached_keys=set(KEYS[:50]), blocks_in_use=990)
    assert chosen([node(1)], [full, node(4, streams=20)]) == (1, 4)


def test_passing_over_hopeless_nodes_never_changes_the_choice():
    draw = random.Random(0)
    for _ in range(300):
        states = [(draw.randrange(0, 101, 10), draw.randrange(0, 1600, 80)) for _ in range(12)]
        nodes = [
            node(epoch, cached_keys=set(KEYS[:cached]), prefill_tokens=queued, last_chosen=draw.randrange(99))
            for epoch, (cached, queued) in enumerate(states)
        ]
        best = min(nodes, key=lambda n: (n.prefill_tokens - 16 * len(n.cached_keys), n.last_chosen))
        assert chosen([], nodes) == (None, best.epoch)


def test_equal_nodes_take_turns():
    router, prompts, decodes = Router("always"), [node(1), node(2)], [node(3), node(4)]
    placements = [router.place(LONG, prompts, decodes) for _ in range(4)]
    assert [(each.prompt.epoch, each.decode.epoch) for each in placements] == [(1, 3), (2, 4)] * 2


def test_nodes_that_cannot_take_the_request_are_passed_over():
    small, unlinked = node(1, unpinned_blocks=100), node(5)
    assert chosen([small, unlinked, node(2, prefill_tokens=9999)], [node(3)]) == (2, 3)
    assert chosen([small, unlinked], [node(3)]) == (None, 3)
    assert chosen([node(1)], [node(3, unpinned_blocks=100)]) is None


def test_each_split_mode():
    short, prompts = Demand(256, 10, 1, KEYS[:16]), [node(1)]
    assert [chosen(prompts, [node(3)], short, split) for split in ("always", "auto")] == [(1, 3), (None, 3)]
    assert [chosen(prompts, [node(3)], LONG, split) for split in ("auto", "never")] == [(1, 3), (None, 3)]
    assert chosen(prompts, [node(3, cached_keys=set(KEYS[:90]))], LONG, "auto") == (None, 3)
    assert chosen(prompts, [node(3)], Demand(1600, 1, 1, KEYS)) == (1, None)
