import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.tools.bench.load import likely_fix


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["decode", "--url", "x"], "cluster of its own"),
        (["decode", "--rate", "2"], "--rate is for the load"),
        (["--rate", "2", "--concurrency", "2"], "only one"),
        (["--rate", "inf"], "finite"),
        (["--prefix-len", "1024"], "below 1024"),
        (["--sampling", "[1]"], "JSON object"),
        (["load", "--plot", "a.gif"], ".png"),
    ],
)
def test_flags_that_make_no_load_are_refused(flags, words):
    assert words in str(CliRunner().invoke(app, ["bench", *flags]).exception)


def test_a_refusal_is_blamed_on_the_token_ids_only_if_they_can_be_its_cause():
    assert "--vocab-size" in likely_fix("HTTP 400: no such token", as_text=False)
    assert "--sampling" in likely_fix("HTTP 422: unknown field ignore_eos", as_text=False)
    assert not likely_fix("HTTP 404: no such model", as_text=False)
    assert not likely_fix("HTTP 400: too long", as_text=True)
