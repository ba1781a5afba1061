import pytest

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.bench.kernels.cases import select
from kvrelay.tools.bench.kernels.comparison import summary
from kvrelay_proto.errors import RelayError


def names(*patterns):
    return [case.row_name(tokens) for case, sizes in select(patterns) for tokens in sizes]


def test_a_pattern_matches_whole_parts_of_a_name():
    assert len(set(names())) == len(names()) == 4 * len(select([]))
    assert {name.split("/")[1] for name in names("Linear/fp8/")} == {"fp8"}
    assert names("recurrent/*/1", "*/48-heads/1") == [
        "recurrent/bf16/48-heads/1",
        "recurrent/bf16/32-heads/1",
    ]
    with pytest.raises(RelayError, match=r"'gemm' matches no row.* linear, experts"):
        names("linear", "gemm")


def test_the_means_keep_decode_and_prefill_apart_and_leave_out_rows_without_a_peer():
    details = [
        {"tokens": 1, "ratio": 0.25},
        {"tokens": 128, "ratio": 4},
        {"tokens": 4096, "ratio": 2},
        {"tokens": 1},
    ]
    rows = [Figure(f"row{place}", "", 1, "µs", details=each) for place, each in enumerate(details)]
    decode, prefill, worst = summary(rows, "NVIDIA H100 80GB HBM3")
    assert (decode.value, prefill.value, worst.value) == pytest.approx((1, 2, 4))
    assert "row1" in worst.description
    assert not worst.remark
    assert all("H200" in figure.remark for figure in summary(rows, "NVIDIA H200"))
    assert not list(summary(rows[3:], "NVIDIA H200"))
