"""A strict stand-in for TensorRT's runtime, on the stand-in GPU of fake_cuda.

    plans = {path.read_bytes(): (lambda inputs: {"out": inputs["x"] * 2}, signature)}
    with fake_tensorrt(plans) as gpu:
        engine = TensorRTEngine(path, plan, signature)

`bundle_plans` makes that map for a whole bundle. Where TensorRT returns False or None and logs a reason,
so does this. Where it would crash, compute garbage or quietly lose time, this raises AssertionError.
Public names and signatures are held to the real bindings by tests/runtime/test_bindings.py.
"""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest import mock

from tests.support import fake_tensorrt_api as api
from tests.support.fake_cuda import fake_cuda
from trtcmp._bundle.manifest import Manifest
from trtcmp._bundle.signature import Signature
from trtcmp._util import hardware


class FakePlan(NamedTuple):
    function: Callable  # of named host tensors, to named tensors
    signature: Signature
    weight_streaming: bool = False
    cost_ms: float = 1.0  # what a call adds to the stand-in's clock
    weights_bytes: int | None = None  # by default, the size of the plan
    layers: tuple = ({"Name": "everything", "LayerType": "kgen"},)  # as the inspector lists them
    host_code: bool = False  # as a version-compatible plan has
    scratch_bytes: int = api.SCRATCH_BYTES  # twice as much while it streams


@dataclass
class State:
    """What a test can see and set, as `gpu.tensorrt`."""

    gpu: object
    plans: dict
    rtx: bool
    calls: Counter = field(default_factory=Counter)  # by the name of the method
    refused: set = field(default_factory=set)  # methods that are to return False or None
    breaks_capture: bool = False
    compilations: int = 0  # just in time, for shapes that the runtime cache lacked
    logger: object = None

    def error(self, message, result=False):
        self.logger.log(api.ILogger.Severity.ERROR, message)
        return result

    def refuses(self, method):
        self.calls[method] += 1
        return method in self.refused and self.error(f"{method} was refused", True)


def bundle_plans(bundle, make_function):
    """Every plan of a bundle. `make_function(component)` gives what that component's plans compute."""
    manifest = Manifest.model_validate_json((bundle / "manifest.json").read_text())
    plans = {}
    for variant in manifest.variants.values():
        for component in variant.components.values():
            function = make_function(component)
            for plan in component.plans:
                fake = FakePlan(
                    function, component.signature, plan.weight_streaming, host_code=plan.version_compatible
                )
                plans[(bundle / plan.path).read_bytes()] = fake
    return plans


@contextmanager
def fake_tensorrt(plans, *, compiler=hardware.RTX, version=None, **gpu_options):
    """A stand-in GPU on which `compiler` is the only one installed, by default in the real RTX's version.

    `plans` maps a plan file's bytes to a FakePlan, or to a pair of function and signature.
    """
    version = version or metadata.version(hardware.RTX)
    with fake_cuda(**gpu_options) as gpu:
        known = {blob: FakePlan(*plan) for blob, plan in plans.items()}
        gpu.tensorrt = State(gpu, known, rtx=compiler == hardware.RTX)
        module = ModuleType(compiler)
        module.__spec__, module.__version__ = ModuleSpec(compiler, None), version
        vars(module).update(api.exports(gpu.tensorrt))
        installed = SimpleNamespace(version=lambda name: version)
        # Not patch.dict, which would forget every module that was first imported in the block.
        real = sys.modules.get(compiler)
        sys.modules[compiler] = module
        try:
            with mock.patch.multiple(
                hardware,
                metadata=installed,
                find_spec=lambda name: module.__spec__ if name == compiler else None,
            ):
                yield gpu
        finally:
            del sys.modules[compiler]
            if real is not None:
                sys.modules[compiler] = real
