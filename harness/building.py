"""Building bundles in tests, without paying for a new process and its imports at every stage."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import trtcmp
from trtcmp._core.compiler import compiler
from trtcmp._util.files import digest
from trtcmp._util.worker import Worker

QUICK = {"num_inference_steps": 3, "calibration_size": 2}


def _placeholder_plan(onnx, plan, signature, toolchain, timing_cache):
    plan.write_text(f"not a plan: {digest(onnx, toolchain)}")


@contextmanager
def stages_in_process(*, real_plans=True):
    """A real plan takes seconds even for a miniature, so tests of other stages leave it out."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Worker, "_run_in_child", Worker._run_here))
        if not real_plans:
            stack.enter_context(mock.patch.object(compiler, "compile_plan", _placeholder_plan))
        yield


def build(model, out, *, real_plans=False, **options):
    with stages_in_process(real_plans=real_plans):
        return trtcmp.build(model, out, **QUICK | options)
