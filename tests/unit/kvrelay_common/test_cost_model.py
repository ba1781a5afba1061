import json
import random

import pytest

from kvrelay_common.cost_model.model import CostModel, ReadLimit
from kvrelay_common.cost_model.profile import read_profile, write_profile
from kvrelay_proto.errors import RelayError
from tests.support.h100_costs import H100_COSTS, H100_PROFILE
from tests.support.hybrid_costs import STATE_PROFILE, WINDOW_PROFILE


def test_a_step_is_priced_by_its_padded_size_rows_context_and_pairs():
    costs = CostModel((1, 100), (1.0, 100.0), 0.5, 0.25, 0.125, padded_sizes=(1, 50, 100))
    load = costs.load(starts=[7, 9, 20], counts=[1, 1, 10])
    assert load == (12, 3, 36, 250)
    assert costs.step_seconds(*load) == pytest.approx(50 + 1.5 + 9 + 31.25)
    assert costs.gemm_seconds(300) == 300


def test_windows_and_an_indexers_top_k_bound_what_their_layers_read():
    layers = [8, 8, 8, 20, 10**9]  # the most tokens that each attends to
    costs = CostModel((1, 100), (1.0, 100.0), read_limits=(ReadLimit(8, 0.6), ReadLimit(20, 0.2)))
    rng = random.Random(0)
    for _ in range(100):
        start, count = rng.randrange(40), rng.randrange(2, 40)
        load = costs.load([5 * start, start], [1, count])
        context = [min(length, most) for length in (5 * start, start) for most in layers]
        pairs = [min(token + 0.5, most) for token in range(start, start + count) for most in layers]
        assert load.context == round(sum(context) / len(layers))
        assert load.pairs == pytest.approx(sum(pairs) / len(layers))


def test_a_prefill_costs_the_sum_of_its_steps():
    steps = [H100_COSTS.load([start], [count]) for start, count in ((64, 2048), (2112, 2048), (4160, 100))]
    expected = sum(H100_COSTS.step_seconds(*step) for step in steps)
    assert H100_COSTS.prefill_seconds(64, 4196, 2048) == pytest.approx(expected)


def test_tokens_within_undoes_the_curve():
    rng = random.Random(0)
    for _ in range(200):
        tokens, extra = rng.uniform(2, 20000), rng.choice([0, 1e-5])
        seconds = H100_COSTS.gemm_seconds(tokens) + tokens * extra
        assert H100_COSTS.tokens_within(seconds, extra) == pytest.approx(tokens)
    assert H100_COSTS.tokens_within(0.001) == 0


def test_good_sizes_fill_tiles():
    sizes = [H100_COSTS.good_size(tokens) for tokens in (3, 100, 300, 639, 1000, 9000)]
    assert sizes == [2, 96, 288, 512, 896, 8192]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_reads_back_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "profile.json"
    write_profile(H100_PROFILE, path)
    text = path.read_text().replace("\n", "\r\n\r\n").replace('"kv_blocks"', '"KV_Blocks"')
    path.write_bytes(text.replace('"version": 1', '"version": "1"').encode(encoding))
    assert read_profile(path) == H100_PROFILE


@pytest.mark.parametrize(("profile", "version"), [(H100_PROFILE, 1), (WINDOW_PROFILE, 2), (STATE_PROFILE, 2)])
def test_only_a_profile_that_an_older_release_would_misread_has_the_new_version(tmp_path, profile, version):
    write_profile(profile, path := tmp_path / "profile.json")
    assert read_profile(path) == profile
    assert json.loads(path.read_text())["version"] == version
    assert ("cache_groups" in path.read_text()) == (version == 2)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda content: content.update(version=4), "version 4"),
        (lambda content: content.update(cache_groups=[{"window": 8}]), "give a group token_bytes"),
        (lambda content: content.update(cache_groups=[{"token_bytes": -1}]), "must be from 0"),
        (lambda content: content["costs"].update(read_limits=[{"tokens": 8, "share": 2}]), "at most 1"),
        (lambda content: content.pop("costs"), "not a cost profile"),
        (lambda content: content.pop("kv_blocks"), "kv_blocks: field required"),
        (lambda content: content.update(step_tokens=0), "step_tokens: input should be greater"),
        (lambda content: content["costs"]["curve_tokens"].reverse(), "curve_tokens must be positive and"),
        (lambda content: content["costs"].update(row_seconds=float("nan")), "row_seconds"),
        (lambda content: content["costs"].update(expert_share=8), "expert_share must be from 0 to 1"),
        (lambda content: content["costs"].update(expert_share=0.5), "give both expert_seconds and"),
        (lambda content: content["costs"].update(row_seconds=1e308), "row_seconds must be at most"),
        (lambda content: content["costs"]["curve_seconds"].__setitem__(0, 1e-300), "must be from 1e-09"),
        (lambda content: content.update(request_seconds=1e308), "request_seconds: input should be less"),
    ],
)
def test_a_bad_profile_names_its_fault(tmp_path, change, complaint):
    path = tmp_path / "profile.json"
    write_profile(H100_PROFILE, path)
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    with pytest.raises(RelayError, match=complaint):
        read_profile(path)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "profile.json"
    with pytest.raises(RelayError, match="cannot read"):
        read_profile(path)
    for content, complaint in (
        (b"{\n\n,", "line 3"),
        (b"\x80\x81abc", "not a cost profile"),
        (b"[]", "needs"),
    ):
        path.write_bytes(content)
        with pytest.raises(RelayError, match=complaint):
            read_profile(path)
