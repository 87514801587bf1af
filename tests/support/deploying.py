"""What the tests of deployment share."""

import gc
from contextlib import contextmanager
from functools import partial

from tests.support.fake_tensorrt import bundle_plans, fake_tensorrt
from trtcmp._bundle.bundle import open_bundle
from trtcmp._runtime.engine_weights import by_initializer
from trtcmp._runtime.onnx_engine import OnnxEngine


@contextmanager
def gpu_for(bundle, other_plans=None, **options):
    """A stand-in GPU on which the bundle's plans compute what its ONNX graphs do."""
    plans = bundle_plans(bundle, lambda c: partial(_as_a_plan, OnnxEngine(bundle / c.onnx, c.signature)))
    with fake_tensorrt(plans | (other_plans or {}), **options) as gpu:
        try:
            yield gpu
        finally:
            gc.collect()  # dropped pipelines close their engines, which needs their GPU


def _as_a_plan(engine, inputs):
    """Weights that are inputs come from the stand-in's memory too."""
    supplied = [spec for spec in engine.signature.weights if spec.name in inputs]
    for name, weight in by_initializer(supplied, inputs).items():
        engine.weights[name].copy_(weight)
    return engine.run(inputs)


def unet(bundle, variant="fp8"):
    return open_bundle(bundle).manifest.variants[variant].components["unet"]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
