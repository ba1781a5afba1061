"""Holds the calls that kvrelay made on the stand-in against the real torch-npu wheel.

The wheel is only read, because importing it needs CANN. `make test` fetches it. KVRELAY_TORCH_NPU_WHEELS
names another folder, and each release in the folder is checked.
"""

import ast
import functools
import os
import re
import sys
import zipfile
from pathlib import Path

import pytest
from torchgen.model import FunctionSchema

from tests.integration.npu.conftest import STAND_IN

FOLDER = Path(os.environ.get("KVRELAY_TORCH_NPU_WHEELS") or Path(sys.prefix) / "wheels")
PRODUCT = Path(__file__).parents[3] / "node_runtime"
# The Python types that each of a schema's types takes.
TAKES = {
    "Tensor": {"Tensor"},
    "float": {"float", "int"},
    "int": {"int"},
    "str": {"str"},
    "bool": {"bool"},
    "SymInt[]": {"int[]"},
    "int[2]": {"int[]"},
    "Tensor[]": {"Tensor[]"},
}
NO_WHEEL = f"needs the wheel: pip download --no-deps --dest {FOLDER} torch-npu"


class Wheel:
    def __init__(self, path):
        self._archive = zipfile.ZipFile(path)
        sections = re.split(r"(?m)^(\w+):$", self.read("csrc/aten/npu_native_functions_by_codegen.yaml"))
        self.sections = dict(zip(sections[1::2], sections[2::2], strict=True))

    def read(self, name):
        return self._archive.read(f"torch_npu/{name}").decode()

    def schema(self, name):
        return FunctionSchema.parse(re.search(rf"func: ({name}\(.*)", self.sections["custom"])[1])

    @functools.cache  # noqa: B019
    def definitions(self, *files):
        return {name: node for file in files for name, node in _definitions(self.read(file)).items()}


def _definitions(source):
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign):
            found |= {each.id: node for each in node.targets if isinstance(each, ast.Name)}
    return found


def _members(node):
    return _definitions(ast.unparse(node.body)) if isinstance(node, ast.ClassDef) else {}


def _parameters(node):
    """Of a function, or of a class's constructor: those that may be given by position, and all."""
    members = _members(node)
    function = members.get("__init__") or members.get("__new__") or node
    ordered = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
    return ordered, {*ordered, *(each.arg for each in function.args.kwonlyargs)}


@pytest.fixture(
    scope="module",
    params=sorted(FOLDER.glob("torch_npu-*.whl")) or [pytest.param(None, marks=pytest.mark.skip(NO_WHEEL))],
    ids=lambda path: path.name.split("-")[1] if path else "absent",
)
def wheel(request):
    return Wheel(request.param)


def _uses_in_product(module):
    """Each `module.name` in the node's code, with the call that it is made in, if any."""
    for path in PRODUCT.rglob("*.py"):
        if "torch_npu" in (source := path.read_text()) and (module != "profiler" or "npu" in path.name):
            nodes = list(ast.walk(ast.parse(source)))
            calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
            for node in nodes:
                if isinstance(node, ast.Attribute) and ast.unparse(node.value) in (
                    module,
                    f"torch_npu.{module}",
                ):
                    yield node.attr, calls.get(node)


def test_each_call_of_an_operator_fits_its_schema(wheel, calls_made):
    in_source = {name for name, call in _uses_in_product("torch_npu") if call}
    assert {call[0] for call in calls_made["operators"]} == in_source
    for name, by_position, by_name, results in calls_made["operators"]:
        schema = wheel.schema(name)
        declared = {each.name: each for each in schema.arguments.flat_all}
        ordered = [each.name for each in schema.arguments.flat_positional]
        assert len(by_position) <= len(ordered), name
        given = dict(zip(ordered, by_position, strict=False)) | dict(by_name)
        assert {each for each in declared if declared[each].default is None} <= given.keys(), name
        for argument, kind in given.items():
            taken = str(declared[argument].type)
            assert kind in TAKES[taken.removesuffix("?")] or (kind, taken[-1]) == ("NoneType", "?"), (
                name,
                argument,
            )
        assert results == len(schema.returns), name


def test_the_stand_ins_operators_have_the_real_order_and_defaults(wheel):
    operators = _definitions("".join(path.read_text() for path in STAND_IN.glob("torch_npu/*.py")))
    for name, function in ((name, node) for name, node in operators.items() if name.startswith("npu_")):
        if isinstance(function, ast.Assign):
            continue
        real, ours = wheel.schema(name).arguments, function.args
        ordered = [each.arg for each in ours.args]
        assert ordered == [each.name for each in real.flat_positional][: len(ordered)]
        real_defaults = {each.name: each.default for each in real.flat_all}
        optional = [*ours.args[len(ours.args) - len(ours.defaults) :], *ours.kwonlyargs]
        for argument, default in zip(optional, ours.defaults + ours.kw_defaults, strict=True):
            value = 2**31 - 1 if ast.unparse(default) == "_UNLIMITED" else ast.literal_eval(default)
            assert value == ast.literal_eval(real_defaults[argument.arg]), (name, argument.arg)


def test_torchs_own_operators_have_npu_kernels(wheel, calls_made):
    """Any other would silently run on the CPU, and could not be captured."""
    native = set(re.findall(r"(?m)^(?:- |[- ] func: )([\w.]+)(?:\(|$)", wheel.sections["supported"]))
    needed = {name for name, is_view, is_composite in calls_made["aten"] if not (is_view or is_composite)}
    assert {"mm", "argmax"} <= needed
    needed -= {"diag_embed"}  # torch makes it of zeros and a copy, on any device
    needed = {"index_add" if name == "index_add_" else name for name in needed}  # torch delegates it so
    # Structured operators are listed by the overload that writes to `out`.
    assert not {name for name in needed if not {name, f"{name}.out", f"{name}_out"} & native}


@pytest.mark.parametrize(
    ("module", "files"),
    [
        ("npu", ("__init__", "graphs", "memory", "npu_config", "streams", "utils")),
        ("profiler", ("experimental_config", "profiler")),
    ],
)
def test_each_python_call_fits_its_signature(wheel, module, files):
    real = wheel.definitions(*(f"{module}/{file}.py" for file in files))
    exported, uses = wheel.read(f"{module}/__init__.py"), list(_uses_in_product(module))
    assert uses
    for name, call in uses:
        assert re.search(rf"\b{name}\b", exported), name
        if call:
            ordered, names = _parameters(real[name])
            assert len(call.args) <= len(ordered), name
            assert {keyword.arg for keyword in call.keywords} <= names, name


def test_the_methods_and_constants_in_use_exist(wheel):
    real = wheel.definitions(
        "npu/graphs.py", "npu/streams.py", "profiler/experimental_config.py", "profiler/profiler.py"
    )
    for owner, names in {
        "NPUGraph": {"update", "replay"},
        "Event": {"record", "synchronize"},
        "Stream": {"synchronize"},
        "profile": {"start", "stop"},
        "ProfilerLevel": {"Level0", "Level1", "Level2"},
        "AiCMetrics": {"PipeUtilization", "AiCoreNone"},
    }.items():
        assert names <= _members(real[owner]).keys()
    assert _parameters(_members(real["NPUGraph"])["update"])[0] == ["cpu_update_input"]
    assert _parameters(real["analyse"])[0][0] == "profiler_path"
    assert '"allow_internal_format"' in wheel.read("npu/npu_config.py")
