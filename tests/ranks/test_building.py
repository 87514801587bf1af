"""What `build --context-parallel` makes and refuses. Nothing here needs a second process."""

import ctypes
import json
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import trtcmp
from harness.building import build, stages_in_process
from miniatures import image_transformers as images
from miniatures import split_models, unets
from miniatures import video_transformers as videos
from tests.support.fake_cuda import fake_cuda
from tests.support.stock import command
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.compiler.kernels import stored_listing
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.graph.collectives import simulate_collective
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.layers import attentions
from trtcmp._leaves import context_parallel
from trtcmp._leaves.doctor import collectives
from trtcmp._leaves.inspection.inspection import inspect_bundle
from trtcmp._leaves.inspection.terminal import render
from trtcmp._leaves.ranks.process_group import Subgroup
from trtcmp._util.errors import InputError, StageError

SPLIT = {"precision": "none", "context_parallel": 2, "calibration_size": 1}


def test_collectives_move_blocks_as_nccl_does():
    operands = [torch.tensor([0, 1]), torch.tensor([10, 11])]
    assert [part.tolist() for part in simulate_collective("all_to_all", operands)] == [[0, 10], [1, 11]]
    assert [part.tolist() for part in simulate_collective("all_gather", operands)] == [[0, 1, 10, 11]] * 2
    assert [part.tolist() for part in simulate_collective("all_reduce", operands)] == [[10, 12]] * 2


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (images.flux2_klein, {"height": 12, "width": 20, "pipeline_args": images.KLEIN}),
        (videos.ltx, {"height": 32, "width": 32, "num_frames": 9}),  # its text is split, under a mask
        (videos.wan22_5b, {"height": 16, "width": 16, "num_frames": 5}),  # a timestep for each token
        (
            images.flux,
            images.SIZE | {"height_range": (12, 20), "width_range": (12, 16), "batch_range": (1, 2)},
        ),
    ],
)
@pytest.mark.slow
def test_other_models_and_ranges_agree_with_pytorch(saved, tmp_path, make, options):
    bundle = open_bundle(build(saved(make), tmp_path / "bundle", dtype="fp32", **SPLIT | options))
    component = bundle.manifest.variants["split"].components["transformer"]
    assert component.ranks == 2 and max(component.checks["relative_l2"].values()) < 1e-4


@pytest.mark.parametrize(("width", "masked"), [(144, False), (132, True)])
@pytest.mark.slow
def test_attention_has_a_mask_only_where_tokens_are_padded(saved, tmp_path, width, masked):
    bundle = build(saved(split_models.flux), tmp_path / "bundle", height=12, width=width, **SPLIT)
    described = attentions(load_graph(bundle / "split/transformer.onnx").graph)
    assert [part.mask is not None for part in described] == [masked] * 2


@pytest.mark.parametrize("fault", ["heads", "padding"])
@pytest.mark.slow
def test_the_export_check_finds_a_wrong_split(saved, tmp_path, fault):
    back, padding = context_parallel.OneRank._own_tokens, context_parallel.OneRank._padding
    planted = {
        "heads": ("_own_tokens", lambda *operands: back(*operands).flip(1)),
        "padding": ("_padding", lambda *operands: ~padding(*operands)),
    }
    with (
        mock.patch.object(context_parallel.OneRank, *planted[fault]),
        pytest.raises(StageError, match="differs from PyTorch"),
    ):
        build(
            saved(split_models.flux), tmp_path / "bundle", height=12, width=20, **SPLIT | {"precision": "fp8"}
        )


def test_a_model_that_cannot_be_split_is_refused_before_calibrating(saved, tmp_path, capsys):
    with pytest.raises(InputError, match="the unet, a UNet2DConditionModel, has none"):
        build(saved(unets.sd15), tmp_path / "bundle", context_parallel=2, **images.SIZE)
    assert "Calibrating" not in capsys.readouterr().err and not (tmp_path / "bundle").exists()


def test_a_compiler_with_no_all_to_all_is_refused(tmp_path):
    old = Toolchain(target="sm90", compiler="tensorrt", compiler_version="10.16.1.11", optimization_level=3)
    with pytest.raises(InputError, match=r"needs the collectives of tensorrt 11\.0"):
        old.require_ranks(2)
    old.with_(compiler_version="11.0.0.1").require_ranks(2)
    with pytest.raises(InputError, match="needs sm80 or later"):  # before the model is looked for
        trtcmp.build(tmp_path / "none", tmp_path / "bundle", context_parallel=2, target="sm75")


@pytest.fixture(scope="module")
def both(saved, tmp_path_factory):
    bundle = tmp_path_factory.mktemp("both") / "bundle"
    build(saved(split_models.flux), bundle, **SPLIT | images.SIZE)
    build(saved(split_models.flux), bundle, precision="int8", calibration_size=1)
    return build(saved(split_models.flux), bundle, **SPLIT | {"precision": "fp8"})


@pytest.mark.slow
def test_a_rebuild_reuses_and_then_keeps_each_split(both, saved, tmp_path, capsys):
    bundle = shutil.copytree(both, tmp_path / "bundle")
    build(saved(split_models.flux), bundle, **SPLIT | {"precision": "fp8"})
    assert "..." not in capsys.readouterr().err
    variants = open_bundle(
        build(saved(split_models.flux), bundle, precision="none", height=20)
    ).manifest.variants
    assert {name: part.ranks for name, part in variants.items()} == {
        "reference": 1,
        "split": 2,
        "int8": 1,
        "fp8": 2,
    }
    assert len({part.components["transformer"].signature.outputs for part in variants.values()}) == 1


def test_one_process_judges_only_what_it_can_run(both, tmp_path):
    report = trtcmp.compare(both, tmp_path / "run", samples=1, gate="none")
    assert list(report.candidates) == ["int8"]
    assert (
        sum("was not scored" in note and "torchrun --nproc-per-node 2" in note for note in report.notes) == 2
    )


def test_what_has_one_rank_refuses_a_split_variant(both, tmp_path, capsys):
    with pytest.raises(InputError, match="a loaded pipeline has one"):
        trtcmp.load(both)
    with pytest.raises(InputError, match="fp8 runs on 2 ranks"):
        trtcmp.tune(both, "fp8", min_psnr=30, out=tmp_path / "tune")
    with pytest.raises(InputError, match="fp8 runs on 2 ranks"):
        trtcmp.compare(both, tmp_path / "run", candidate="fp8")
    assert command("export-triton", both, "--out", tmp_path / "models") == 2
    assert "a Triton model has one" in capsys.readouterr().err


def test_a_split_variant_packs_whole(both, tmp_path):
    packed = open_bundle(trtcmp.pack(both, tmp_path / "pack", variant="split"))
    assert packed.manifest.variants["split"].components["transformer"].onnx == "split/transformer.onnx"
    assert command("verify", packed.root) == 0


@pytest.mark.slow
def test_at_real_widths_attention_is_fused_and_each_rank_has_its_share(tmp_path):
    pipeline, quick = split_models.wide_flux(), {"num_inference_steps": 2, "calibration_size": 1}
    options = quick | split_models.WIDE[split_models.wide_flux] | {"precision": "fp8", "target": "sm89"}
    for ranks in (2, 4):
        folder = build(
            pipeline,
            tmp_path / "bundle",
            real_plans=True,
            context_parallel=ranks,
            name=f"on{ranks}",
            **options,
        )
    bundle = open_bundle(folder)
    described = inspect_bundle(bundle, card_name="L40S")

    def products_bytes(name):
        """From the compiler's own listing, of the layers that have a row for each token."""
        listing = stored_listing(
            bundle, bundle.manifest.variants[name].components["transformer"].current_plan
        )
        return next(k.activation_bytes for k in listing.kernels if "x_embedder" in k.multiplies)

    whole = sum(layer.macs for layer in bundle.manifest.recorded["transformer"].layers.values())
    for ranks, most in ((2, 0.55), (4, 0.30)):
        variant = described.variants[f"on{ranks}"]
        one = variant.components["transformer"]
        assert {(run.fused, run.precision) for run in one.kernels.attention.values()} == {(True, "fp8")}
        assert one.kernels.quantized_share > 0.99 and not one.kernels.fallbacks
        assert 1 / ranks <= sum(layer.macs for layer in one.layers) / whole <= most
        assert 1 / ranks <= products_bytes(f"on{ranks}") / products_bytes("reference") <= most
        assert variant.estimate.scaling.link_gb_per_s == 32 and variant.estimate.scaling.speedup < ranks
    on_nvlink = inspect_bundle(bundle, ["on2"], "H100").variants["on2"].estimate.scaling
    assert on_nvlink.exchange_ms == pytest.approx(
        described.variants["on2"].estimate.scaling.exchange_ms * 32 / 450
    )
    assert "an estimated" in (text := render(described)) and "That assumes PCIe 4 x16, at 32 GB/s" in text
    assert json.loads(described.model_dump_json())["variants"]["reference"]["estimate"]["scaling"] is None


@pytest.mark.parametrize("operation", ["all_to_all", "all_gather", "all_reduce"])
def test_the_doctors_plans_compile(tmp_path, operation):
    with stages_in_process():
        path, _, signature = collectives.compiled(tmp_path, operation, 4, "bfloat16")
    assert path.stat().st_size and signature.outputs[0].shape[0] == (16 if operation == "all_gather" else 4)


def test_tensorrt_is_given_the_communicator_in_a_named_capsule():
    group = SimpleNamespace(_get_backend=lambda device: SimpleNamespace(_comm_ptr=lambda: 0xABC0))
    with fake_cuda(), mock.patch("torch.distributed.get_rank"), mock.patch.object(Subgroup, "collective"):
        capsule = Subgroup(group, None).communicator()
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    assert read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"ncclComm_t") == 0xABC0
