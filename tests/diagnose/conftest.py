import os
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.support.fake_tensorrt import FakePlan, bundle_plans, fake_tensorrt
from trtcmp._core.compiler.plans import compiler
from trtcmp._runtime.onnx_engine import OnnxEngine
from trtcmp._util.worker import Worker

# These tests import Polygraphy here, where it fixes its choice of compiler for every later test.
os.environ.setdefault("POLYGRAPHY_USE_TENSORRT_RTX", "1")

_REAL_CHILD = Worker._run_in_child


@contextmanager
def _stand_in(bundle=None, *, really_compile=False, alter=lambda onnx, function: function, **options):
    """A stand-in GPU whose plans compute what their ONNX graphs do, as `alter` changes that.

    Plans that are compiled meanwhile run on it too, and `gpu.compiled` lists their bytes.
    """

    def computes(onnx, signature):
        return alter(onnx, OnnxEngine(onnx, signature).run)

    def run_in_child(worker, title, task):
        if task.func != compiler.compile_plan:
            return worker._run_here(title, task)
        onnx, plan, signature, *_ = task.args
        if really_compile:
            _REAL_CHILD(worker, title, task)
        else:
            plan.write_text(f"not a plan: {onnx}")
        gpu.compiled.append(plan.read_bytes())
        gpu.tensorrt.plans[plan.read_bytes()] = FakePlan(computes(onnx, signature), signature)

    plans = bundle_plans(bundle, lambda c: computes(bundle / c.onnx, c.signature)) if bundle else {}
    with fake_tensorrt(plans, **options) as gpu, mock.patch.object(Worker, "_run_in_child", run_in_child):
        gpu.compiled = []
        yield gpu


@pytest.fixture
def stand_in():
    return _stand_in


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTCMP_CACHE", str(tmp_path / "cache"))
