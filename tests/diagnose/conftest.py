import os
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.support.fake_tensorrt import FakePlan, bundle_plans, fake_tensorrt
from trtcmp._core.compiler.plans import load_compiler
from trtcmp._runtime.onnx_engine import OnnxEngine
from trtcmp._util import stages

# These tests import Polygraphy here, where it fixes its choice of compiler for every later test.
os.environ.setdefault("POLYGRAPHY_USE_TENSORRT_RTX", "1")

_REAL_CHILD = stages.child


@contextmanager
def _stand_in(bundle=None, *, really_compile=False, alter=lambda onnx, function: function, **options):
    """A stand-in GPU whose plans compute what their ONNX graphs do, as `alter` changes that.

    Plans that are compiled meanwhile run on it too, and `gpu.compiled` lists their bytes.
    """

    def computes(onnx, signature):
        return alter(onnx, OnnxEngine(onnx, signature).run)

    @contextmanager
    def compiler():
        with _REAL_CHILD(load_compiler) as real:

            def call(doing, method, onnx, plan, signature, *rest):
                if really_compile:
                    real(doing, method, onnx, plan, signature, *rest)
                else:
                    plan.write_text(f"not a plan: {onnx}")
                gpu.compiled.append(plan.read_bytes())
                gpu.tensorrt.plans[plan.read_bytes()] = FakePlan(computes(onnx, signature), signature)

            yield call

    def child(target, *arguments):
        return compiler() if target is load_compiler else stages.in_process(target, *arguments)

    plans = bundle_plans(bundle, lambda c: computes(bundle / c.onnx, c.signature)) if bundle else {}
    with fake_tensorrt(plans, **options) as gpu, mock.patch.object(stages, "child", child):
        gpu.compiled = []
        yield gpu


@pytest.fixture
def stand_in():
    return _stand_in


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTCMP_CACHE", str(tmp_path / "cache"))
