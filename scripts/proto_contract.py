"""Refuses a change to the .proto files that would break a released client or node.

proto/contract.txt lists every call, field and value that has been offered. `--record` adds the new ones.
"""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf import descriptor_pb2 as descriptors

from kvrelay_proto import v1

CONTRACT = Path(__file__).parents[1] / "proto" / "contract.txt"
_HEADER = "# Written by `make proto`. Every line must stay true, so never edit or remove one.\n"

_Field = descriptors.FieldDescriptorProto


def current_files() -> Iterator[descriptors.FileDescriptorProto]:
    for module in pkgutil.iter_modules(v1.__path__):
        if module.name.endswith("_pb2"):
            serialised = importlib.import_module(f"{v1.__name__}.{module.name}").DESCRIPTOR.serialized_pb
            yield descriptors.FileDescriptorProto.FromString(serialised)


def promises(files: Iterable[descriptors.FileDescriptorProto]) -> set[str]:
    lines = set()
    for file in files:
        name = Path(file.name).name
        lines.add(f"{name} package {file.package} go_package {file.options.go_package}")
        for service in file.service:
            for call in service.method:
                takes = "stream " * call.client_streaming + _short(call.input_type)
                gives = "stream " * call.server_streaming + _short(call.output_type)
                lines.add(f"{name} {service.name}.{call.name}({takes}) returns ({gives})")
        lines.update(f"{name} {line}" for line in _types("", file.message_type, file.enum_type))
    return lines


def _types(
    scope: str,
    messages: Iterable[descriptors.DescriptorProto],
    enums: Iterable[descriptors.EnumDescriptorProto],
) -> Iterator[str]:
    for enum in enums:
        yield from (f"{scope}{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        name = scope + message.name
        yield name
        yield from _types(f"{name}.", message.nested_type, message.enum_type)
        for field in message.field:
            kind = _short(field.type_name) or _Field.Type.Name(field.type).removeprefix("TYPE_").lower()
            if field.proto3_optional:
                kind = f"optional {kind}"
            elif field.label == _Field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.HasField("oneof_index"):
                kind += f" in {message.oneof_decl[field.oneof_index].name}"
            yield f"{name}.{field.name} = {field.number}: {kind}"


def _short(type_name: str) -> str:
    return type_name.removeprefix(".kvrelay.v1.")


def recorded() -> set[str]:
    return {line for line in CONTRACT.read_text().splitlines() if line and not line.startswith("#")}


def main() -> None:
    now, before = promises(current_files()), recorded()
    if broken := sorted(before - now):
        sys.exit("These no longer hold. Put them back, and add a new field or call:\n" + "\n".join(broken))
    if "--record" in sys.argv:
        CONTRACT.write_text(_HEADER + "".join(f"{line}\n" for line in sorted(now)))
    elif now - before:
        sys.exit("The .proto files have grown. Run 'make proto' and commit the result.")
    print("The .proto files keep their contract.")


if __name__ == "__main__":
    main()
