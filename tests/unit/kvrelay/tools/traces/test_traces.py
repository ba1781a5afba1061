import json
import os
import tracemalloc
from pathlib import Path

import pytest

from kvrelay.tools.traces import read_trace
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
        ("```csv\n" + CLEAN.replace("1374", "1.374E+03") + "```\n", "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(",", " "), "utf-8"),
        ("Of TIMESTAMP, ContextTokens and GeneratedTokens\n" + CLEAN, "utf-8"),
        ("Of TIMESTAMP, ContextTokens and GeneratedTokens\n" + CLEAN.replace(",", "   "), "utf-8"),
        (
            "ContextTokens TIMESTAMP GeneratedTokens\n"
            ' 1374 1 Mar 2024 1:00:00 44 \n96 "1 Mar 2024 1:00:02.5" 109',
            "utf-8",
        ),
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
        ("Title\nTIMESTAMP,ContextTokens\n0,5\n", "line 2: the header has no column GeneratedTokens"),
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


FIRST = '{"timestamp": 1000, "input_length": 700, "output_length": 44, "hash_ids": [0, 1]}'
SECOND = '{"timestamp": 3500, "input_length": 96, "output_length": 9, "hash_ids": [0]}'


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"{FIRST}\n{SECOND}", "utf-8"),
        (json.dumps([json.loads(FIRST), json.loads(SECOND)], indent=2), "utf-8"),
        (f"A title\r\n\r\n{SECOND.upper()}\r\n# a note\r\n\ufeff{FIRST}\r\n\x1a", "utf-16"),
        (f"[\n  {FIRST},\n  {SECOND}\n]\n", "utf-8-sig"),
        (
            FIRST.replace("700", '"700"').replace("[0, 1]", "[0.0, 1.0]")
            + "\n"
            + SECOND.replace("96", "96.0"),
            "utf-8",
        ),
    ],
)
def test_json_lines_keep_their_prefixes(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == [(0.0, 700, 44), (2.5, 96, 9)]
    requests = read_trace(tmp_path / "trace.csv")
    assert [(each.piece_ids, each.piece_tokens) for each in requests] == [((0, 1), 512), ((0,), 512)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (SECOND[:30], "it is not one JSON object"),
        (SECOND.replace("output_length", "length"), "it has no output_length"),
        (SECOND.replace("96", "true"), "input_length is 'True'"),
        (SECOND.replace("3500", "NaN"), "timestamp is 'nan'"),
        (SECOND.replace("3500", "-1e9"), "timestamp is '-1000000000.0'. It must be a number from 0 up"),
        (SECOND.replace("3500", "1700158546680"), "timestamp is '1700158546680'. That is 19,678 days"),
        (SECOND.replace("[0]", "[0.5]"), "hash_ids must be"),
        (SECOND.replace("[0]", "[0, 1]"), "2 hash_ids are too many"),
    ],
)
def test_a_fault_in_json_lines_is_reported_with_its_line(tmp_path, line, words):
    with pytest.raises(RelayError, match=f"line 3: {words}"):
        read(tmp_path, f"{FIRST}\n\n{line}\n")


@pytest.mark.parametrize(
    "damaged", [FIRST[1:], FIRST[20:-1], FIRST[-5:], "x" + FIRST, FIRST[1:].replace('"', "")]
)
def test_a_damaged_first_line_is_not_taken_for_a_title(tmp_path, damaged):
    with pytest.raises(RelayError, match="line 2: it is not one JSON object"):
        read(tmp_path, f"Trace {{v2}}, timestamp: 2024\n{damaged}\n{SECOND}\n")


def test_a_damaged_only_line_is_still_json_lines(tmp_path):
    with pytest.raises(RelayError, match="line 1: it is not one JSON object"):
        read(tmp_path, FIRST[1:])


def test_nothing_is_read_past_the_limit(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, (CLEAN + "2024-03-02 00:00:03,5,1\n" * 100).encode())
    # The writer stays open, so a reader that wanted the whole file would wait for ever.
    assert len(read_trace(Path(f"/dev/fd/{reader}"), limit=60)) == 60
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "0,0,5\n1,700,44\n2,9,0\n3.5,96,9\n4,0,0\n",
        "\n".join(["", FIRST.replace("700", "0"), FIRST, SECOND.replace(": 9,", ": 0,"), SECOND]),
    ],
)
def test_rows_of_zero_tokens_are_counted_and_left_out(tmp_path, caplog, text):
    assert read(tmp_path, text, limit=2) == [(0.0, 700, 44), (2.5, 96, 9)]
    assert "left out 2 rows of zero tokens, starting at line 2" in caplog.text


def test_a_row_takes_little_memory(tmp_path):
    rows, file = 5000, tmp_path / "long.csv"
    lines = (f"2023-11-16 18:{row // 100:02}:00.{row % 100:02},{1000 + row % 7},300\n" for row in range(rows))
    file.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(lines))
    tracemalloc.start()
    try:
        assert len(read_trace(file)) == rows
        assert tracemalloc.get_traced_memory()[1] < 250 * rows
    finally:
        tracemalloc.stop()


def test_timestamps_without_hours_say_what_was_assumed(tmp_path, caplog):
    file = tmp_path / "excel.csv"
    file.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n59:58.5,10,2\n00:01.0,10,2\n")
    assert [request.arrival for request in read_trace(file)] == [0, 2.5]
    assert f"{file}: its timestamps have no hours" in caplog.text
