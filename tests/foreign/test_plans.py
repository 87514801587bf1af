"""Finished plans, on the stand-in GPU. Each computes what ModelOpt's export of the miniature does."""

import numpy as np
import onnxruntime
import pytest
import torch

import trtcmp
from harness.building import build
from harness.calling import image
from miniatures import unets
from tests.support.deploying import flip_a_byte, gpu_for
from tests.support.fake_tensorrt import FakePlan
from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.signature import Signature, TensorSpec
from trtcmp._util import hardware


def batched(name, *shape):
    shapes = {"shape": (2, *shape), "min_shape": (1, *shape), "max_shape": (8, *shape)}
    return TensorSpec(name=name, dtype="float32", **shapes)


SIGNATURE = Signature(
    inputs=(batched("x", 4, 8, 8), TensorSpec(name="t", dtype="float32", shape=(1,)), batched("c", 77, 32)),
    outputs=(batched("latent", 4, 8, 8),),
    constants={},
    result=None,
)


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "unet.plan").write_bytes(b"their plan")
    return tmp_path / "unet.plan"


@pytest.fixture
def gpu(modelopt, bundle, plan):
    graph = modelopt(None, names={"sample": "x", "timestep": "t", "encoder_hidden_states": "c"})
    session = onnxruntime.InferenceSession(graph)

    def compute(inputs):
        return {"latent": torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0])}

    return lambda **options: gpu_for(bundle, {plan.read_bytes(): FakePlan(compute, SIGNATURE, **options)})


@pytest.fixture
def add(saved, bundle, plan):
    return lambda: open_bundle(build(saved(unets.sd15), bundle, name="theirs", plan={"unet": plan}))


def test_with_no_gpu_a_plan_is_refused(add, monkeypatch):
    monkeypatch.setattr(hardware, "find_gpu", lambda: None)
    with pytest.raises(trtcmp.InputError, match=r"only on a GPU.*none here"):
        add()


def test_a_plan_is_matched_run_packed_and_held_to_its_hash(add, gpu, bundle, tmp_path):
    stock = image(unets.sd15(), "a kite", num_inference_steps=3)
    with gpu():
        add()
        limits = {"min_psnr": 40, "max_memory_ratio": 3}  # its inputs are in FP32
        assert (
            trtcmp.compare(bundle, tmp_path / "run", candidate="theirs", samples=2, **limits).verdict
            == "pass"
        )
        trtcmp.pack(bundle, tmp_path / "pack", variant="theirs")
        assert trtcmp.verify(tmp_path / "pack", report=tmp_path / "run").verdict == "pass"
        assert np.abs(image(trtcmp.load(tmp_path / "pack"), "a kite") - stock).mean() < 1
        flip_a_byte(tmp_path / "pack/theirs/unet.plan")
        with pytest.raises(trtcmp.InputError, match=r"unet.plan"):
            trtcmp.load(tmp_path / "pack")
    with pytest.raises(trtcmp.InputError, match="runs only with TensorRT"):
        trtcmp.compare(bundle, tmp_path / "run", candidate="theirs", runtime="onnxruntime")


def test_a_rebuild_with_no_gpu_keeps_the_plan_while_the_reference_stands(add, gpu, bundle, saved):
    with gpu():
        add()
    assert "theirs" in open_bundle(build(saved(unets.sd15), bundle)).manifest.variants
    assert "theirs" in trtcmp.inspect(bundle, gpu="L40S").variants
    assert "theirs" not in open_bundle(build(saved(unets.sd15), bundle, reset="plan")).manifest.variants


def test_a_plan_of_another_gpu_or_release_is_refused(add, gpu, plan):
    with gpu():
        plan.write_bytes(b"another release's plan")
        with pytest.raises(trtcmp.InputError, match="loads only with the release that compiled it"):
            add()


def test_host_code_needs_trust(add, gpu, monkeypatch):
    with gpu(host_code=True):
        with pytest.raises(trtcmp.InputError, match="set TRTCMP_TRUST_PLANS=1"):
            add()
        monkeypatch.setenv("TRTCMP_TRUST_PLANS", "1")
        assert add().manifest.variants["theirs"].components["unet"].current_plan.version_compatible
