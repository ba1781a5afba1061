import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.tools.loadgen.goodput import GoodputSearch
from kvrelay.tools.loadgen.summary import Summary, Targets, Trial
from kvrelay.tools.loadgen.timing import Timing
from kvrelay.tools.loadgen.workload import Prompts, Workload
from kvrelay.tools.traces import TraceRequest


@given(capacity=st.floats(0.01, 1000), first=st.floats(0.5, 50))
def test_the_search_ends_just_below_the_capacity(capacity, first):
    search = GoodputSearch(first, 0.1, 100)
    while rate := search.next_rate():
        search.shares[rate] = 0.9 if rate <= capacity else 0.89
    assert len(search.shares) <= 14
    reachable = min(capacity, 100) if capacity >= 0.1 else 0
    assert reachable / 1.05 <= search.goodput <= reachable


def test_a_summary_of_known_timings():
    timings = [Timing(sent, [sent + 0.5, sent + 0.6, sent + 1], 10, 3) for sent in (0, 1, 2)]
    timings += [Timing(3, [5], 10, 1), Timing(5, error="lost")]
    summary = Summary(Trial(Workload([], concurrency=1), timings), Targets(600, 251))
    details = summary.details()
    assert (summary.output_rate, details["prompt_tokens_per_s"], details["share_on_target"]) == (2, 8, 0.6)
    assert details["first_token_ms"]["p50"] == 500 and details["inter_token_ms"]["p50"] == pytest.approx(250)
    assert details["steady_tokens_per_s"] == 3
    assert not Targets(600, 249).met_by(timings[0])


def test_prompts_share_their_pieces_and_nothing_else():
    prompts = Prompts(50_000)
    first, second, cut = (
        prompts.token_ids(TraceRequest(0, tokens, 1, pieces, 8))
        for tokens, pieces in ((30, (0, 1)), (30, (0, 2)), (11, (0, 1)))
    )
    assert (len(first), first[:8], first[:11]) == (30, second[:8], cut)
    assert first[8:16] != second[8:16] and first[16:] != second[16:]
    assert Prompts(50_000).token_ids(TraceRequest(0, 8, 1, (0,), 8)) != first[:8]
