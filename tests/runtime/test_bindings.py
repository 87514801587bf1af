"""Every TensorRT name that trtcmp and the stand-in use exists in the real bindings, with that signature."""

import ast
import inspect
import re
from enum import EnumType
from pathlib import Path
from types import SimpleNamespace

import pytest

import trtcmp
from tests.support import fake_tensorrt_api, real_bindings
from trtcmp._core.graph.editing import DTYPES
from trtcmp._runtime.tensorrt_engine import TensorRTEngine
from trtcmp._runtime.tensorrt_plan import _FLOAT_NAMES

# In a file that uses `trt.`, a variable or attribute with one of these names holds such an object.
RECEIVERS = {
    "builder": ["Builder"],
    "network": ["INetworkDefinition"],
    "parser": ["OnnxParser"],
    "config": ["IBuilderConfig", "IRuntimeConfig"],
    "runtime": ["Runtime"],
    "engine": ["ICudaEngine"],
    "context": ["IExecutionContext"],
    "inspector": ["EngineInspector"],
    "kernels": ["IRuntimeCache"],
}
OURS = {f"ICudaEngine.{name}" for name in dir(TensorRTEngine)}  # which is also called `engine`

# May be used only where the compiler is TensorRT-RTX.
RTX_ONLY = fake_tensorrt_api.RTX_ONLY | {
    "ComputeCapability",
    "REQUIRE_USER_ALLOCATION",
    "num_compute_capabilities",
    "set_compute_capability",
}


@pytest.fixture(scope="module", params=[*real_bindings.CLASSIC_VERSIONS, "rtx"])
def real(request):
    return SimpleNamespace(names=real_bindings.describe(request.param), rtx=request.param == "rtx")


def meanings(node):
    """The dotted TensorRT names that an attribute access can stand for."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.insert(0, node.attr)
        node = node.value
    parts.insert(0, node.id if isinstance(node, ast.Name) else "")
    if parts[-1].startswith("_") or parts[-1] in ("name", "value"):
        return []
    if "trt" in parts[:-1]:
        return [".".join(parts[parts.index("trt") + 1 :])]
    return [f"{owner}.{parts[-1]}" for owner in RECEIVERS.get(parts[-2].lstrip("_"), [])]


def accepts(overload, call):
    rest = dict(overload[len(call.args) :])
    keywords = {keyword.arg for keyword in call.keywords}
    required = {name for name, has_default in rest.items() if not has_default}
    return len(call.args) <= len(overload) and required <= keywords <= rest.keys()


def check(source, real):
    """The names that `source` uses, and those that it uses wrongly."""
    nodes = list(ast.walk(ast.parse(source)))
    calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
    used, wrong = set(), []
    for node in nodes:
        names = meanings(node) if isinstance(node, ast.Attribute) else []
        if not names or OURS.intersection(names):
            continue
        if not real.rtx and any(RTX_ONLY.intersection(name.split(".")) for name in names):
            continue
        declared = {name: real.names[name] for name in names if name in real.names}
        used.update(declared)
        overloads = [overload for member in declared.values() for overload in member["overloads"]]
        call = calls.get(node)
        unpacks = call and any(ast.unparse(one).startswith("*") for one in (*call.args, *call.keywords))
        if not declared:
            wrong.append(f"line {node.lineno}: no {' or '.join(names)}")
        elif isinstance(node.ctx, ast.Store) and not any(member["writable"] for member in declared.values()):
            wrong.append(f"line {node.lineno}: {node.attr} cannot be set")
        elif call and not unpacks and not any(accepts(overload, call) for overload in overloads):
            wrong.append(f"line {node.lineno}: {node.attr} takes {overloads}")
    return used, wrong


def test_the_source_uses_only_what_exists(real):
    used, wrong = set(), []
    for path in Path(trtcmp.__file__).parent.rglob("*.py"):
        source = path.read_text()
        if re.search(r"\btrt\.[A-Z]", source):
            names, problems = check(source, real)
            used |= names
            wrong += [f"{path.name}, {problem}" for problem in problems]
    assert not wrong
    assert {"IExecutionContext.execute_async_v3", "TensorIOMode.INPUT", "Runtime"} <= used
    types = [*_FLOAT_NAMES, *(name.upper() for name in DTYPES if name not in _FLOAT_NAMES.values())]
    assert "BF16" in types and {f"DataType.{name}" for name in types} <= real.names.keys()


@pytest.mark.parametrize(
    "mistake",
    [
        "trt.DataType.FLOAT16",
        "self.trt.Runtime()",
        "context.execute_async_v3(stream=1)",
        "self._context.set_input_shape(name, shape, 0)",
        "binding.context.execute_async_v4(1)",
        "engine.device_memory_size_v2 = 1",
        "engine.num_io_tensors()",
    ],
)
def test_a_planted_mistake_is_found(real, mistake):
    assert len(check(mistake, real)[1]) == 1


def test_names_kept_for_rtx_are_really_its_own(real):
    present = {part for name in real.names for part in name.split(".")}
    assert RTX_ONLY & present == (RTX_ONLY if real.rtx else set())


def test_the_stand_in_has_nothing_that_tensorrt_lacks(real):
    classes = fake_tensorrt_api.exports(SimpleNamespace(rtx=real.rtx))
    classes |= {"Runtime": fake_tensorrt_api.Runtime, "ILogger.Severity": classes["ILogger"].Severity}
    for owner, fake in classes.items():
        members = fake.__members__ if isinstance(fake, EnumType) else vars(fake)
        for name, member in members.items():
            if name.startswith("_") or (name in RTX_ONLY and not real.rtx):
                continue
            declared = real.names[f"{owner}.{name}"]
            if inspect.isfunction(member):
                parameters = list(inspect.signature(member).parameters)[1:]
                assert parameters in [[name for name, _ in one] for one in declared["overloads"]], (
                    owner,
                    name,
                )
            elif not isinstance(fake, EnumType) and not isinstance(member, type):
                writable = not isinstance(member, property) or member.fset is not None
                assert writable == declared["writable"], (owner, name)
