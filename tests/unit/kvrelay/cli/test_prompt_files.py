import gzip

import pytest

from coordinator.limits import MAX_BODY_BYTES
from kvrelay.api.prompts import token_ids_of
from kvrelay.cli.prompt_files import count_entries, read_entries


def read(tmp_path, content, name="prompts.txt", file_format="auto"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    entries = list(read_entries(path, file_format))
    assert count_entries(path) == len(entries)
    return entries


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, end):
    lines = ["café ", "", "  \t", "你好\u2028世界\x0c!", "[bold]last"]
    entries = read(tmp_path, end.join(lines).encode(encoding))
    assert [(each.line, each.prompt) for each in entries] == [(1, lines[0]), (4, lines[3]), (5, lines[4])]


def test_json_lines_in_each_form(tmp_path):
    lines = [
        '{"prompt": "a", "id": 0, "temperature": 1, "seed": null}',
        '\ufeff{"prompt_token_ids": [1]}',
        '{"messages": [], "tools": []}',
        '"text"',
        "[1, 2]",
    ]
    entries = read(tmp_path, "\n".join(lines))
    assert [each.prompt for each in entries] == [
        *("a", {"prompt_token_ids": [1]}, {"messages": [], "tools": []}, "text", [1, 2])
    ]
    assert (entries[0].id, entries[0].options) == (0, {"temperature": 1})
    assert read(tmp_path, lines[0], file_format="text")[0].prompt == lines[0]


def test_whole_numbers_with_a_point_are_token_ids(tmp_path):
    (entry,) = read(tmp_path, '{"prompt": [5.0, 6]}')
    assert token_ids_of(entry.prompt) == [5, 6]


def test_json_under_a_title_is_not_run_as_text(tmp_path):
    content = '# my prompts\n{"id": 1, "prompt": "a"}'
    assert "--input-format jsonl" in read(tmp_path, content)[1].error.message
    assert read(tmp_path, content, file_format="jsonl")[1].prompt == "a"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "a"', "not JSON"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' twice"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b'{"question": "a"}', "It has ['question']"),
        (b"[" * 100_000, "cannot be read"),
        (b"x" * (MAX_BODY_BYTES + 10), "longer than the limit"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_line_spoils_only_itself(tmp_path, line, message):
    first, bad, last = read(tmp_path, b'"a"\n' + line + b'\n"b"\n', "prompts.jsonl")
    assert (first.prompt, bad.line, last.line, last.prompt) == ("a", 2, 3, "b")
    assert message in bad.error.message


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n  {"prompt": "a"}\n]', "one JSON document"),
        ('[{"prompt": "a"}]', "one JSON document"),
        ('{\n  "prompt": "a"\n}', "one JSON document"),
        (gzip.compress(b"a"), "compressed"),
    ],
    ids=["array", "array on one line", "object", "gzip"],
)
def test_another_kind_of_file_is_refused_whole(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)
