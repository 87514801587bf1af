"""Tensor parallelism, tokens on any number of ranks, and shared tiles, on real processes."""

import numpy as np
import pytest
from PIL import Image

import trtcmp
from harness.building import build
from miniatures import image_transformers as images
from miniatures import split_models
from miniatures.adapters import random_lora
from tests.support import on_ranks

pytestmark = pytest.mark.slow

MODELS = {
    "flux": (split_models.flux, {"height": 12, "width": 20, "pipeline_args": {"max_sequence_length": 5}}),
    "qwen": (split_models.qwen_image, {"height": 12, "width": 20}),
    "wan": (split_models.wan, {"height": 16, "width": 48, "num_frames": 5}),
}
PROMPTS = ["a fox", "a cart", "a ferry", "a kettle"]
EXACT = {"dtype": "fp32", "calibration_size": 2}


def five_heads():
    return split_models.with_heads(images.flux(), 5)


def comparing(bundle, label="run", **options):
    return "compare", {
        "bundle": bundle,
        "out": f"{bundle}.{label}",
        "prompt": PROMPTS,
        "gate": "none",
    } | options


def only_on_two(saved, folder):
    make, sampling = MODELS["flux"]
    options = EXACT | sampling | {"precision": "int8", "swap_lora": True, "components": "vae_decoder"}
    options |= {"vae_tiling": True, "height": 28, "width": 36}
    build(saved(make), swap := folder / "swap", name="whole", **options)
    build(saved(make), swap, tensor_parallel=2, recipe="dynamic", **options)
    build(saved(make), swap, tensor_parallel=2, precision="none")
    lora = random_lora(make(), ["transformer"], folder / "lora.safetensors")
    counts = {"fit_samples": 2, "search_samples": 2, "confirm_samples": 2, "num_inference_steps": 8}
    return {
        "lora": comparing(swap, lora=lora, candidate="split,int8"),
        "split reference": comparing(folder / "flux", "b", reference="split", candidate="fp8"),
        "layers": comparing(folder / "flux", "layers", candidate="fp8", prompt="a fox", layers=True),
        "tune": (
            "tune",
            {"bundle": folder / "wan", "variant": "split", "computed_steps": 5}
            | counts
            | {"out": folder / "skip"},
        ),
        "skipping": comparing(folder / "wan", "skip", candidate="split-5calls", num_inference_steps=8),
    }


def only_on_three(saved, folder):
    wanted = {}
    for name, (make, sampling) in (MODELS | {"padded": (five_heads, MODELS["flux"][1])}).items():
        bundle = build(
            saved(make), folder / f"{name}-tokens", precision="none", context_parallel=3, **EXACT | sampling
        )
        wanted[f"{name}-tokens"] = comparing(bundle)
    options = {"height": 16, "width": 464, "num_frames": 5, "vae_tiling": True, "components": "vae_decoder"}
    build(
        saved(split_models.wan),
        tiled := folder / "tiled",
        precision="none",
        context_parallel=3,
        **EXACT | options,
    )
    wanted["tiles"] = comparing(tiled, plant=["counted_tiles", folder / "tiles{rank}"])
    return wanted


def only_on_four(saved, folder):
    make, sampling = MODELS["wan"]
    options = EXACT | sampling | {"precision": "none", "tensor_parallel": 2}
    build(saved(make), bundle := folder / "pairs", **options)
    build(saved(make), bundle, name="both", context_parallel=2, **options)
    return {
        "with tokens": comparing(bundle, candidate="both"),
        "with guidance": comparing(bundle, "cfg", candidate="split", cfg_parallel=True),
    }


@pytest.fixture(scope="module")
def on(saved, tmp_path_factory):
    """on(2) is the folder of one torchrun on that many ranks, and rank 0's result of each of its calls."""
    done = {}

    def results(ranks):
        if ranks not in done:
            folder, wanted = tmp_path_factory.mktemp("ranks"), {}
            for name, (make, sampling) in MODELS.items():
                bundle, options = folder / name, EXACT | sampling
                build(saved(make), bundle, precision="none", tensor_parallel=ranks, **options)
                build(saved(make), bundle, precision="fp8", name="whole", **options)
                build(saved(make), bundle, precision="fp8", tensor_parallel=ranks, **options)
                wanted[name] = comparing(bundle)
            wanted["planted"] = comparing(
                folder / "flux", "planted", candidate="split", plant=["wrong_shard"]
            )
            wanted |= {2: only_on_two, 3: only_on_three, 4: only_on_four}[ranks](saved, folder)
            outcomes = on_ranks.calls(ranks, folder, wanted)
            done[ranks] = {label: of_ranks[0] for label, of_ranks in outcomes.items()} | {"folder": folder}
        return done[ranks]

    return results


def psnr(report, variant):
    assert not isinstance(report, str), report
    return report["candidates"][variant]["metrics"]["psnr_db"]


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("model", MODELS)
def test_split_weights_give_the_unsplit_images(on, ranks, model):
    report = on(ranks)[model]
    print(model, ranks, *(f"{name} {psnr(report, name)['mean']:.1f}" for name in report["candidates"]))
    assert psnr(report, "split")["min"] >= 60
    assert psnr(report, "fp8")["mean"] == pytest.approx(psnr(report, "whole")["mean"], abs=2)
    assert report["candidates"]["fp8"]["ranks"]["tensor_parallel"] == ranks


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_wrong_shard_is_seen(on, ranks):
    assert psnr(on(ranks)["planted"], "split")["max"] < 35


@pytest.mark.parametrize("model", [*MODELS, "padded"])
def test_tokens_split_over_ranks_that_do_not_divide_the_heads(on, model):
    assert psnr(on(3)[f"{model}-tokens"], "split")["min"] >= 60
    described = (
        trtcmp.inspect(on(3)["folder"] / f"{model}-tokens").variants["split"].components["transformer"]
    )
    assert described.attention_exchange == ("padded heads" if model == "padded" else "keys and values")


def test_every_rank_decodes_some_tiles_of_the_same_video(on):
    assert psnr(on(3)["tiles"], "split")["min"] >= 60
    counts = [len((on(3)["folder"] / f"tiles{rank}").read_text()) for rank in range(3)]
    assert min(counts) > 0 and max(counts) < 0.5 * sum(counts)


def test_it_composes_with_tokens_and_with_guidance(on):
    assert psnr(on(4)["with tokens"], "both")["min"] >= 60
    assert psnr(on(4)["with guidance"], "split")["min"] >= 60
    ranks = on(4)["with tokens"]["candidates"]["both"]["ranks"]
    assert (ranks["count"], ranks["context_parallel"], ranks["tensor_parallel"]) == (4, 2, 2)


def test_each_rank_gets_its_share_of_a_swapped_lora(on, tmp_path):
    folder, report = on(2)["folder"], on(2)["lora"]
    assert psnr(report, "split")["min"] >= 60
    trtcmp.generate(folder / "swap", tmp_path, variant="reference", prompt=PROMPTS[0])
    plain, adapted, int8 = (
        np.asarray(Image.open(path / "0000.png"), float)
        for path in (tmp_path, folder / "swap.run/reference", folder / "swap.run/int8")
    )
    assert np.abs(int8 - adapted).mean() < np.abs(plain - adapted).mean() / 3


def test_it_composes_with_a_split_reference_with_layers_and_with_skipped_steps(on):
    results = on(2)
    expected = psnr(results["flux"], "fp8")["mean"]
    assert psnr(results["split reference"], "fp8")["mean"] == pytest.approx(expected, abs=0.5)
    assert any(row["precision"] == "fp8" for row in results["layers"]["candidates"]["fp8"]["layers"])
    assert results["skipping"]["candidates"]["split-5calls"]["engine_calls"] == 10
