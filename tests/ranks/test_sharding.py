"""What `build --tensor-parallel` makes and refuses. Nothing here needs a second process."""

import shutil
from unittest import mock

import pytest
import torch

import trtcmp
from harness.building import build
from miniatures import image_transformers as images
from miniatures import split_models, unets
from miniatures import video_transformers as videos
from tests.support.fake_tensorrt import fake_tensorrt
from tests.support.stock import command
from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.calls import golden_calls
from trtcmp._core.graph.collectives import collectives
from trtcmp._core.graph.files import load_graph
from trtcmp._leaves.ranks.engine import OpenRequest, _Member
from trtcmp._leaves.tensor_parallel.rank_graph import RankGraph
from trtcmp._runtime.engine_weights import StoredWeights

SPLIT = {"precision": "none", "tensor_parallel": 2, "calibration_size": 1}


@pytest.fixture
def flux(built):
    return built(split_models.flux, **SPLIT | images.SIZE | {"precision": "fp8", "recipe": "stock"})


def test_ranks_hold_columns_and_rows_of_the_models_own_weights(built):
    folder = built(split_models.flux, dtype="fp32", **SPLIT | images.SIZE)
    stock = split_models.flux().transformer.state_dict()
    first, second = (StoredWeights(folder / f"split/transformer.rank{rank}.onnx") for rank in (0, 1))
    block, single = "transformer_blocks.0", "single_transformer_blocks.0.proj_out.weight"
    for layer, axis in (("attn.to_q", 0), ("attn.to_out.0", 1), ("ff.net.0.proj", 0), ("norm1.linear", 0)):
        name = f"{block}.{layer}.weight"
        assert all(map(type(stock[name]).equal, (first[name], second[name]), stock[name].chunk(2, axis)))
    # Its input is the attention's 64 features and then the MLP's 256, and a rank has half of each.
    assert second[single].equal(stock[single][:, [*range(32, 64), *range(192, 320)]])
    assert not second[f"{block}.attn.to_out.0.bias"].any()
    reductions = [
        str(node.name) for node in collectives(load_graph(folder / "split/transformer.rank0.onnx").graph)
    ]
    assert sum("/attn/" in name or "/ff" in name for name in reductions) == 4  # one for each, in two streams


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (
            images.flux2_klein,
            {"height": 12, "width": 20, "pipeline_args": images.KLEIN},
        ),  # one product for all
        (videos.ltx, {"height": 32, "width": 32, "num_frames": 9}),  # rotary tables as wide as the model
        (unets.sd15, {"batch_range": (1, 2)}),  # GEGLU, and the batch and heads on one axis
        (split_models.flux, images.SIZE | {"precision": "nvfp4", "recipe": "stock"}),
    ],
)
def test_every_attention_of_other_models_is_split(saved, tmp_path, make, options):
    manifest = open_bundle(build(saved(make), tmp_path / "bundle", **SPLIT | options)).manifest
    ((name, info),), variant = manifest.recorded.items(), list(manifest.variants.values())[-1]
    graph = variant.components[name]
    attentions = {layer: one.macs for layer, one in info.layers.items() if one.kind == "attention"}
    assert attentions and all(graph.macs[layer] == macs // 2 for layer, macs in attentions.items())


def test_the_build_finds_a_wrong_shard(saved, tmp_path):
    def first_ranks(self, sharding, size):
        return sharding.ranges(size, 0, self.ranks)

    with (
        mock.patch.object(RankGraph, "_ranges", first_ranks),
        pytest.raises(trtcmp.StageError, match="graphs differ"),
    ):
        build(saved(split_models.flux), tmp_path / "bundle", **SPLIT | images.SIZE)


def test_more_ranks_than_heads_are_refused_before_calibrating(saved, tmp_path, capsys):
    with pytest.raises(trtcmp.InputError, match=r"has only 4\. Give at most that"):
        build(saved(split_models.flux), tmp_path / "bundle", **SPLIT | images.SIZE | {"tensor_parallel": 5})
    assert "Calibrating" not in capsys.readouterr().err


def test_a_rebuild_keeps_the_split_and_a_new_one_quantizes_nothing_again(flux, saved, tmp_path, capsys):
    bundle, model = shutil.copytree(flux, tmp_path / "bundle"), saved(split_models.flux)
    capsys.readouterr()
    build(model, bundle, calibration_size=1)
    assert "..." not in capsys.readouterr().err
    build(model, bundle, calibration_size=1, tensor_parallel=4)
    assert "Reusing fp8/transformer.onnx" in capsys.readouterr().err
    assert sorted(path.name for path in bundle.glob("fp8/*.plan")) == [
        f"transformer.rank{n}.plan" for n in range(4)
    ]
    build(model, bundle, calibration_size=1, reset="tensor-parallel")
    assert [path.name for path in bundle.glob("fp8/*.plan")] == ["transformer.plan"]
    assert not list(bundle.glob("fp8/*.rank*"))


def test_a_ranks_plan_gets_its_communicator_and_only_its_own_inputs(flux):
    bundle = open_bundle(flux)
    component, inputs = (
        bundle.manifest.variants["fp8"].components["transformer"],
        golden_calls(bundle, "transformer")[0].inputs,
    )
    ones = {spec.name: torch.ones(spec.shape) for spec in component.signature.outputs}
    second = (flux / component.parts["rank1"].plan).read_bytes()
    group = mock.MagicMock(**{"team.return_value.place": 1})
    with fake_tensorrt({second: (lambda _: ones, component.signature)}) as gpu:
        member = _Member(group, bundle, OpenRequest(0, component, "tensorrt", None, teams=1))
        assert member.run(inputs)["output"].cpu().eq(1).all()
        assert gpu.tensorrt.calls["set_communicator"] == 1
        member.close()


def test_a_slim_pack_has_each_ranks_plan(flux, tmp_path):
    packed = trtcmp.pack(flux, tmp_path / "pack", variant="fp8", slim=True)
    assert sorted(path.name for path in packed.glob("fp8/*")) == [
        "transformer.rank0.plan",
        "transformer.rank1.plan",
    ]
    assert command("verify", packed) == 0


@pytest.mark.slow
def test_at_real_widths_each_rank_has_its_share_with_attention_fused(tmp_path):
    make, quick = split_models.wide_flux, {"num_inference_steps": 2, "calibration_size": 1, "target": "sm89"}
    options = quick | split_models.WIDE[make] | {"precision": "fp8", "tensor_parallel": 2}
    folder = build(make(), tmp_path / "bundle", real_plans=True, **options)
    variant = trtcmp.inspect(folder, gpu="H100").variants["fp8"]
    first = variant.components["transformer"]
    for graph in (first, first.parts["rank1"]):
        assert {(run.fused, run.precision) for run in graph.kernels.attention.values()} == {(True, "fp8")}
        assert not graph.kernels.fallbacks
        assert graph.plan_bytes < 0.6 * (folder / "fp8/transformer.onnx.data").stat().st_size
    assert 1 < variant.estimate.scaling.speedup < 2
    assert [size > first.plan_bytes for size in variant.estimate.scaling.memory_bytes] == [True, True]


@pytest.mark.slow
def test_plans_compile_where_tokens_and_weights_are_split_in_different_numbers(tmp_path):
    options = SPLIT | images.SIZE | {"tensor_parallel": 3, "context_parallel": 2, "target": "sm89"}
    folder = build(split_models.with_heads(images.flux(), 3), tmp_path / "b", real_plans=True, **options)
    graph = open_bundle(folder).manifest.variants["split"].components["transformer"]
    assert graph.split.attention_exchange == "keys and values" and len(list(folder.glob("split/*.plan"))) == 6
