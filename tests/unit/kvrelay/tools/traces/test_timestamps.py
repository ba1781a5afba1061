import datetime
import json
import random

import pytest

from kvrelay.tools.traces import read_trace
from kvrelay_proto.errors import RelayError

pytestmark = pytest.mark.filterwarnings("error")

DAY = 86_400
DATES = [f"2023-11-16 18:15:{second}.5" for second in range(10, 40)]
SPELLINGS = {
    "iso": lambda moment: moment.isoformat(),
    "american": lambda moment: f"{moment:%m/%d/%Y %I:%M:%S.%f %p}",
    "german": lambda moment: f"{moment:%d.%m.%Y %H:%M:%S,%f}",
    "short year": lambda moment: f"{moment:%y-%m-%d %H:%M:%S.%f}",
    "web server": lambda moment: f"[{moment:%d/%b/%Y:%H:%M:%S.%f %z}]",
    "zone name": lambda moment: f"{moment:%Y-%m-%d %H:%M:%S.%f} PST",
    "compact": lambda moment: f"{moment:%Y%m%d%H%M%S.%f}",
    "compact milliseconds": lambda moment: f"{moment:%Y%m%d%H%M%S%f}"[:17],
    "seconds": lambda moment: str(moment.timestamp()),
    "milliseconds": lambda moment: f"{moment.timestamp() * 1e3:.0f}",
    "microseconds": lambda moment: f"{moment.timestamp() * 1e6:.0f}",
    "nanoseconds": lambda moment: f"{moment.timestamp() * 1e9:.0f}",
    "excel days": lambda moment: f"{moment.timestamp() / DAY + 25569:.10f}",
    "excel minutes": lambda moment: f"{moment:%M:%S.%f}"[:7],
    "time of day": lambda moment: f"{moment:%H:%M:%S.%f}",
    "twelve hours": lambda moment: f"{moment:%I:%M:%S.%f %p}",
}


def read_csv(tmp_path, cells, name="TIMESTAMP"):
    rows = "".join(f"{cell};5;1\n" for cell in cells)
    (tmp_path / "trace").write_text(f"{name};ContextTokens;GeneratedTokens\n{rows}")
    return [request.arrival for request in read_trace(tmp_path / "trace")]


def read_json_lines(tmp_path, numbers, name="timestamp"):
    lines = (json.dumps({name: number, "input_length": 5, "output_length": 1}) for number in numbers)
    (tmp_path / "trace").write_text("\n".join(lines))
    return [request.arrival for request in read_trace(tmp_path / "trace")]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("seed", range(4))
def test_every_spelling_keeps_the_gaps_and_reports_a_bad_row(tmp_path, spelling, seed):
    chance = random.Random(f"{spelling} {seed}")
    midnight = datetime.datetime(
        2023, chance.randint(1, 12), chance.randint(14, 28), tzinfo=datetime.timezone.utc
    )
    offsets = [chance.randint(-1400, 1400) / 10 for _ in range(30)]
    cells = [SPELLINGS[spelling](midnight + datetime.timedelta(seconds=offset)) for offset in offsets]
    expected = sorted(offset - min(offsets) for offset in offsets)
    assert read_csv(tmp_path, cells) == pytest.approx(expected, abs=1e-4)
    for bad in (
        "1970-01-01 00:00:00",
        "9999-12-31 23:59:59",
        "-5",
        "0",
        "May",
        "2023-11",
        "1e300",
        "nan",
        "",
    ):
        row = chance.choice([0, chance.randrange(30)])
        with pytest.raises(RelayError, match=f"line {row + 2}: TIMESTAMP is '{bad}'"):
            read_csv(tmp_path, [*cells[:row], bad, *cells[row:]])


@pytest.mark.parametrize(
    ("cells", "arrivals"),
    [
        (["0", "45246.76", "45246.77"], [0, 45246.76, 45246.77]),
        (["0", "1,250", "# a note", "2,500"], [0, 1.25, 2.5]),
        (["45000.5", "46000"], [0, 999.5]),
        ([20 * DAY, 0, "1e-1", 3 * DAY, 50 * DAY], [0, 0.1, 3 * DAY, 20 * DAY, 50 * DAY]),
        ([*[DATES[0]] * 30, "2023-11-26 18:15:10.5"], [*[0] * 30, 10 * DAY]),
        (["2023-11-05 01:59:59 PDT", "2023-11-05 01:00:01 pst"], [0, 2]),
        (["2023-10-29 02:59:59 GMT+2", "2023-10-29 02:00:01 GMT+1"], [0, 2]),
        (["2023-11-16 18:15:46 JST", "2023-11-16 18:15:48 JST"], [0, 2]),
        (["Nov 16 23:59:59", "Nov 17 00:00:01"], [0, 2]),
        (["31/12/23 23:59:59", "01/01/24 00:00:01"], [0, 2]),
        (["2024-03-01 23:59:59", "02.03.2024 00:00:01"], [0, 2]),
        (["01:00:00", "15:00:00"], [0, 14 * 3600]),
        ([f"{minute % 60:02}:00.0" for minute in range(0, 200, 4)], list(range(0, 12_000, 240))),
    ],
)
def test_unusual_timestamps_are_read(tmp_path, cells, arrivals):
    assert read_csv(tmp_path, cells) == pytest.approx(arrivals)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ([*DATES, "18:15:50.1"], "line 32: .* no year"),
        ([*DATES, "2023-11-16"], "line 32: .* no hour"),
        ([*DATES, "2023-12-16 18:15:50"], "line 32: .* 30 days from"),
        ([*DATES, "2023-11-16 18:15:50 PST"], "line 32: .* time zone"),
        (["11/16/2023 1:00", "11/17/2023 1:00", "18/11/2023 1:00"], "line 4: .* no such date"),
        (["Feb 28 23:59:59", "Mar 1 00:00:01"], "line 2: .* no year"),
        (["980", "1,250"], "line 3: .* thousands or a fraction"),
        (["0", "#DIV/0!"], "line 3: .* from 0 up"),
        ([*DATES, "########"], "line 32: .* Write the date"),
        (["0", "-500", "2"], "line 3: .* from 0 up"),
        (["45246.76", "45250.1"], "line 2: .* timestamp_s or timestamp_days"),
        (["1.70016E+12", "1.70016E+12"], "line 2: .* rounded away"),
        (["20231116", "20231117"], "line 2: .* no time of day"),
        (range(0, 3_500_000_000, 100_000_000), "unit is unclear"),
        (["15:46", "15:47"], "line 2: .* hours and minutes"),
        (["15:46.7", "55:00.0"], "line 3: .* Without the hour"),
        (["20:00:00", "09:00:00"], "line 3: .* Without the date"),
        (["20:00:00", "20:61:00"], "line 3: .* Write a time"),
    ],
)
def test_unclear_timestamps_are_refused_with_their_line(tmp_path, cells, words):
    with pytest.raises(RelayError, match=words):
        read_csv(tmp_path, cells)


@pytest.mark.parametrize(
    ("name", "cells", "gap"),
    [
        ("timestamp_ms", [0, 2500], 2.5),
        ("Timestamp (\xb5s)", [1_700_000_000, 1_702_500_000], 2.5),
        ("timestamp_s", [45246.12345, 45246.62345], 0.5),
        ("timestamp_days", [45246.5, 45250], 3.5 * DAY),
    ],
)
@pytest.mark.parametrize("read", [read_csv, read_json_lines])
def test_a_named_unit_wins(tmp_path, read, name, cells, gap):
    assert read(tmp_path, cells, name) == pytest.approx([0, gap])


def test_json_lines_count_milliseconds_unless_their_size_says_otherwise(tmp_path):
    assert read_json_lines(tmp_path, [0, 20 * DAY * 1000, 21 * DAY * 1000]) == [0, 20 * DAY, 21 * DAY]
    for scale in (10**3, 10**6, 10**9):
        assert read_json_lines(tmp_path, [1_700_000_000 * scale, 1_700_000_002 * scale]) == [0, 2]
    with pytest.raises(RelayError, match=r"line 1: .* timestamp_ms or timestamp_s"):
        read_json_lines(tmp_path, [1_700_000_000, 1_700_000_002])
