import pytest

from kvrelay.traces import read_trace
from kvrelay_proto.errors import RelayError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CLEAN = HEADER + "2024-03-01 23:59:59.5000000,1374,44\n2024-03-02 00:00:02.0000000,96,109\n"


def read(tmp_path, text, encoding="utf-8", limit=None):
    (tmp_path / "trace.csv").write_bytes(text.encode(encoding))
    requests = read_trace(tmp_path / "trace.csv", limit)
    return [(request.arrival, request.prompt_tokens, request.output_tokens) for request in requests]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        ("Trafic d'été\n\n" + CLEAN.lower().replace("\n", "\n;;\n").replace(",", ";"), "cp1252"),
        (
            'generated_tokens, note, Context Tokens, timestamp\n109, "a, b", 96.0, 12.5\n44, , "1,374", 10\n',
            "utf-8",
        ),
        (HEADER + "01.03.2024 23:59:59.5,1374,44\n02.03.2024 00:00:02,96,109\n", "utf-8"),
        (HEADER + "2024-03-01T23:59:59.5Z,1374,44\n2024-03-02T01:00:02+01:00,96,109\n", "utf-8"),
    ],
)
def test_a_trace_as_people_save_it_reads_like_a_clean_one(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == [(0.0, 1374, 44), (2.5, 96, 109)]


def test_a_limit_takes_the_first_requests(tmp_path):
    assert read(tmp_path, CLEAN, limit=1) == [(0.0, 1374, 44)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("TIMESTAMP,ContextTokens\n0,5\n", "GeneratedTokens"),
        (HEADER, "no requests"),
        (CLEAN + "\n2024-03-02 00:00:03,-5,1\n", "line 5: ContextTokens is '-5'"),
        (CLEAN + "soon,5,1\n", "line 4: TIMESTAMP is 'soon'"),
        (CLEAN + "2024-03-02 00:00:03,5\n", "line 4: GeneratedTokens is ''"),
        (CLEAN + "2024-03-02 00:00:03,1,200,7\n", "line 4: it has more cells"),
        (HEADER + "01/03/2024 23:59:59,5,1\n02/03/2024 00:00:02,5,1\n", "the day or the month"),
    ],
)
def test_a_fault_is_reported_with_its_line(tmp_path, text, words):
    with pytest.raises(RelayError, match=words):
        read(tmp_path, text)
