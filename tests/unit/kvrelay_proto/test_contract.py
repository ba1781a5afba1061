"""The check that CI runs on the .proto files notices each kind of breaking change."""

import pytest

from scripts.proto_contract import current_files, promises


def message(file, name):
    return next(each for each in file.message_type if each.name == name)


BREAKS = {
    "renumbered": lambda file: setattr(message(file, "Ticket").field[0], "number", 99),
    "renamed": lambda file: setattr(message(file, "Ticket").field[0], "name", "holder"),
    "retyped": lambda file: setattr(message(file, "Ticket").field[0], "type", 9),
    "repeated": lambda file: setattr(message(file, "Ticket").field[0], "label", 3),
    "field removed": lambda file: message(file, "Ticket").field.pop(),
    "value removed": lambda file: file.enum_type[0].value.pop(),
    "call removed": lambda file: file.service[0].method.pop(),
    "made a stream": lambda file: setattr(file.service[0].method[0], "server_streaming", True),
    "package moved": lambda file: setattr(file, "package", "kvrelay.v2"),
}


def node_file():
    return next(file for file in current_files() if file.name.endswith("/node.proto"))


@pytest.mark.parametrize("change", BREAKS)
def test_a_breaking_change_loses_a_promise(change):
    file = node_file()
    BREAKS[change](file)
    assert promises([node_file()]) - promises([file])


def test_an_addition_loses_none():
    file = node_file()
    message(file, "Ticket").field.add(name="extra", number=99, type=9)
    assert promises([node_file()]) < promises([file])
