"""The scheduler with fewer slots than adapters."""

from hypothesis import given, settings
from hypothesis import strategies as st

from node_runtime.scheduler.adapter_slots import AdapterSlots
from tests.support.scheduler_rig import Rig, family


class LoraRig(Rig):
    """A slot takes a step to fill, and every row is checked against what its slot then holds."""

    def __init__(self, adapter_slots, **options):
        super().__init__(**options)
        self.held, self.filling, self.fills = {}, {}, []
        self.slots = self.scheduler.adapters = AdapterSlots(adapter_slots, set("abcd"), self._fill)

    def _fill(self, digest, slot):
        assert all(row.adapter_slot != slot for batch in self.in_flight for row in batch.rows)
        self.held[slot], self.filling[slot] = None, digest
        self.fills.append(digest)

    def ask(self, adapter, tokens, n=1, priority=0, team=""):
        first = family([3, 4, 5, 6, 7], tokens, n, priority=priority)
        for each in (first, *first.siblings):
            each.adapter, each.root_key = adapter, adapter.encode()
            each.team = team
        return self.add(first)

    def step(self):
        filled, self.filling = self.filling, {}
        self.held |= filled
        for slot in filled:
            self.slots.finish_fill(slot)
        self.launch()
        for row in (row for batch in self.in_flight for row in batch.rows):
            assert self.held.get(row.adapter_slot, "") == row.adapter
        return super().step() or bool(self.filling)


def test_a_popular_adapter_cannot_keep_another_out():
    rig = LoraRig(1)
    rig.ask("a", 6)
    rig.step(), rig.step()
    rare, base = rig.ask("b", 2), rig.ask("", 2)
    for _ in range(60):
        rig.ask("a", 6)
        rig.step()
    assert rare.ended and base.ended and rig.fills == ["a", "b", "a"]
    assert not rig.scheduler.counters.preemptions


def test_the_slot_that_has_been_idle_longest_is_taken():
    rig = LoraRig(2)
    for adapter in "abacab":
        rig.ask(adapter, 2)
        rig.run()
    assert rig.fills == list("abcb")


def test_an_urgent_request_takes_the_slot_of_bulk_work():
    rig = LoraRig(1, depth=2)
    bulk = rig.ask("a", 40, priority=1)
    for _ in range(4):
        rig.step()
    urgent = rig.ask("b", 2)
    while not urgent.ended:
        rig.step()
    assert not bulk.ended and rig.scheduler.counters.preemptions == 1
    rig.run()
    assert len(rig.streams[bulk]) == 40


def test_one_team_cannot_hold_every_slot():
    rig = LoraRig(2, blocks=128, depth=2)
    bulk = [rig.ask(adapter, 60, team="big") for adapter in "aab"]
    for _ in range(6):
        rig.step()
    small = [rig.ask(adapter, 3, team="small") for adapter in "cd"]
    while not all(each.ended for each in small):
        rig.step()
    # It gets half of the slots, at the cost of the adapter with the fewest streams.
    assert not any(each.ended for each in bulk) and rig.scheduler.counters.preemptions == 1
    rig.run()
    assert [len(rig.streams[each]) for each in bulk] == [60] * 3


def test_a_team_keeps_its_last_slot():
    rig = LoraRig(2, blocks=128)
    for adapter, team in ("a", "one"), ("b", "two"), ("c", "three"), ("d", "one"):
        rig.ask(adapter, 20, team=team)
        rig.step(), rig.step()
    rig.run()
    assert not rig.scheduler.counters.preemptions


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["", *"abcd"]),
            st.integers(1, 12),
            st.integers(1, 3),
            st.integers(0, 1),
            st.sampled_from(["", "one", "two"]),
            st.integers(0, 3),
        ),
        max_size=14,
    ),
    st.integers(1, 3),
    st.integers(1, 2),
)
def test_every_request_ends_on_its_own_adapter(requests, slots, depth):
    rig, asked = LoraRig(slots, blocks=12, slots=4, depth=depth), []
    for *request, steps in requests:
        asked.append(rig.ask(*request))
        for _ in range(steps):
            rig.step()
        if len(asked) % 5 == 0:
            rig.scheduler.end(asked[-2])
    rig.run()
    assert all(each.ended for each in asked) and not rig.slots.in_use
