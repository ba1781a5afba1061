from kvrelay.tools.bench import transports
from tests.support.ucx import choose_path


def test_both_transports_are_measured_and_neither_copies_the_pool(monkeypatch):
    choose_path("direct", monkeypatch)
    pool_bytes = 192 << 20
    figures = transports.figures("cpu", pool_bytes, repeats=1)
    assert [figure.name for figure in figures] == ["transport_tcp", "transport_nixl"]
    for figure in figures:
        rates = [figure.details[f"{order}_gb_per_s"] for order in ("in_order", "shuffled")]
        assert (figure.value, figure.details["pool_bytes"]) == (min(rates), pool_bytes)
        assert figure.details["extra_memory_bytes"] < pool_bytes / 2
