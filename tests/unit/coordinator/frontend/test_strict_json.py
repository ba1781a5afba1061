import json

import pytest

from coordinator import limits
from coordinator.frontend.strict_json import parse_json
from kvrelay_proto.errors import RelayError


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}"), ('[[],"]",', "]")])
def test_nesting_is_allowed_up_to_the_limit(opening, closing):
    def nested(depth):
        return opening * (depth - 1) + "[]" + closing * (depth - 1)

    assert parse_json(nested(limits.MAX_JSON_DEPTH), "it") == json.loads(nested(limits.MAX_JSON_DEPTH))
    for depth in (limits.MAX_JSON_DEPTH + 1, 1000):
        with pytest.raises(RelayError, match="nested more than 64"):
            parse_json(nested(depth), "it")


def test_brackets_and_quotes_inside_a_string_count_for_no_limit():
    text = '[{",\\' * limits.MAX_JSON_STRINGS_AND_CONTAINERS
    assert parse_json(json.dumps([text]), "it") == [text]
