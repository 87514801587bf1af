"""What a report says about how its variants were built, and the estimate that stands in for a GPU."""

import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from harness.reports import make_report
from miniatures import unets
from trtcmp._bundle.bundle import open_bundle
from trtcmp._compare.completion import complete_report, nearest_recipe
from trtcmp._compare.run_folder import read_report, write_reports
from trtcmp._core.compiler import estimate
from trtcmp._core.compiler.kernels import Kernel, Listing
from trtcmp._core.quantization.recipes import load_recipe
from trtcmp._runtime.config import RunConfig

SECRET = "a secret project"


@pytest.fixture(scope="module")
def bundle(built, made_once):
    folder = made_once(SECRET, lambda folder: (folder / "secret.txt").write_text(f"{SECRET}\n"))
    options = {"recipe": "stock", "precision": "fp8,int8", "calibration_size": 1}
    return open_bundle(built(unets.sd15, calibration_prompts=folder / "secret.txt", **options))


def completed(bundle, run, reference="reference", **options):
    names = {"reference": reference, "fp8": "fp8", "int8": "int8"}
    run_configs = [
        RunConfig(bundle, name, bundle.sampling, "onnxruntime", label=label) for label, name in names.items()
    ]
    return complete_report(make_report(run, **options), SimpleNamespace(variants=run_configs, require=()))


def test_a_recipe_is_named_by_the_nearest_built_in_one():
    def nearest(recipe):
        return nearest_recipe(load_recipe(recipe).model_dump(mode="json"))

    for name in ("default", "stock", "max", "smoothquant"):
        assert nearest(name) == (name, {})
    assert nearest({"ignored_layers": ["mid"]}) == ("default", {"ignored_layers": ["mid"]})
    assert nearest_recipe({"skip_list": list(load_recipe("stock").skip_list)}) == ("stock", {})


def test_the_report_says_when_and_how_and_nothing_private(bundle, tmp_path):
    write_reports(completed(bundle, tmp_path), tmp_path)
    report = read_report(tmp_path)
    assert timedelta(0) <= datetime.now(UTC) - report.created < timedelta(minutes=10)
    build = report.candidates["int8"].build
    assert (build.recipe, build.recipe_changes, build.parent, build.target) == (
        "stock",
        {},
        "reference",
        "sm89",
    )
    layers = bundle.manifest.recorded["unet"].layers
    quantized = sum(
        layers[name].macs for name in bundle.manifest.variants["int8"].components["unet"].quantized
    )
    total = sum(layer.macs for layer in layers.values() if layer.kind != "attention")
    assert build.quantized_share == pytest.approx(quantized / total)

    page = (tmp_path / "report.html").read_text()
    for words in (f"Made on {report.created:%Y-%m-%d}", "with custom prompts", f"{quantized / total:.1%}"):
        assert words in page
    assert "secret" in json.dumps(bundle.manifest.variants["int8"].calibration.model_dump())
    assert "secret" not in page + (tmp_path / "report.json").read_text()


@pytest.mark.parametrize(("reference", "reference_gb"), [("reference", 4), ("int8", 2)])
def test_the_estimate_is_over_this_runs_reference_and_passes_no_gate(
    bundle, tmp_path, monkeypatch, reference, reference_gb
):
    moved_gb = {"reference": 4, "fp8": 1, "int8": 2}

    def listing(_, plan):
        sizes = {"activation_bytes": moved_gb[plan.path.partition("/")[0]] * 10**9, "weight_bytes": 0}
        kernel = Kernel(
            name="", precision="fp16", multiplies=(), modules=("a",), fused_attention=False, **sizes
        )
        return Listing(kernels=(kernel,), scratch_bytes=0)

    monkeypatch.setattr(estimate, "stored_listing", listing)
    report = completed(bundle, tmp_path, reference)
    fp8 = report.candidates["fp8"]
    # An L40S moves 864 GB/s, of which the best case reaches 90%, and a launch takes 1 us.
    assert (fp8.estimate.gpu, fp8.estimate.low_ms) == ("L40S", pytest.approx(1000 / 864 / 0.9 + 0.001))
    assert fp8.estimate.speedup == pytest.approx(reference_gb, rel=0.01)
    assert report.reference.estimate.speedup == 1
    assert {gate.name for gate in fp8.gates if gate.status == "not measured"} == {"latency", "memory"}
    assert completed(bundle, tmp_path, gpu=True).candidates["fp8"].estimate is None


def test_it_says_why_there_is_no_estimate(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("trtcmp._core.compiler.estimate.CARDS", ())
    write_reports(completed(bundle, tmp_path), tmp_path)
    reason = "No estimate of speed for reference, fp8, int8: the peak rates of no sm89 card are known."
    assert reason in (tmp_path / "summary.md").read_text()
