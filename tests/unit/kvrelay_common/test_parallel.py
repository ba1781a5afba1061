"""What each rank of a layout holds."""

import itertools
import random
from collections import Counter

import pytest

from kvrelay_common.parallel import ParallelLayout
from kvrelay_proto.errors import StartupError


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_a_stage_holds_each_feature_of_each_expert_once(expert_parallel):
    for sizes in itertools.product((1, 2, 3), repeat=3):
        layout, held = ParallelLayout(*sizes, expert_parallel), Counter()
        for rank in range(layout.ranks):
            parts = layout.own_experts(rank, 11), layout.own_expert_features(rank, 36)
            held.update(itertools.product([layout.place(rank).stage], *parts))
        assert held == Counter(itertools.product(range(layout.pipeline), range(11), range(36)))
        assert layout.place(layout.ranks - layout.replica_ranks) == (layout.data - 1, layout.pipeline - 1, 0)


def test_stages_are_even_and_begin_only_where_they_may():
    assert list(map(len, ParallelLayout(pipeline=4).stage_layers(61))) == [16, 15, 15, 15]
    chance = random.Random(0)
    for _ in range(200):
        starts = [0, *sorted(chance.sample(range(1, 20), chance.randrange(8)))]
        layout = ParallelLayout(pipeline=chance.randint(1, len(starts)))
        stages = layout.stage_layers(20, starts)
        assert len(stages) == layout.pipeline and list(itertools.chain(*stages)) == list(range(20))
        assert all(stage and stage.start in starts for stage in stages)
    with pytest.raises(StartupError, match="at most 2 pipeline stages"):
        ParallelLayout(pipeline=3).stage_layers(20, [0, 4])


def test_hosts_take_equal_shares_and_whole_replicas():
    ParallelLayout(tensor=8, pipeline=2, hosts=2).check_hosts()
    ParallelLayout(tensor=2, data=8, hosts=2).check_hosts()
    with pytest.raises(StartupError, match="equal shares of a node of 4 ranks"):
        ParallelLayout(tensor=4, hosts=3).check_hosts()
    with pytest.raises(StartupError, match="one replica on several hosts"):
        ParallelLayout(tensor=8, data=2, hosts=4).check_hosts()
