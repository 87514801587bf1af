"""Whole searches, on a miniature with two layers that INT8 ruins."""

import json
import shlex
import shutil
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from unittest import mock

import onnx_ir as ir
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

import trtcmp
from harness.building import build, stages_in_process
from miniatures import unets
from trtcmp._build.graphs import GraphBuilder
from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.calls import golden_calls
from trtcmp._bundle.update import updating
from trtcmp._cli.main import app
from trtcmp._compare.run_folder import read_report
from trtcmp._config.commands import TuneConfig
from trtcmp._core.graph.editing import subgraph
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.layers import LAYER, layer_span, quantized_nodes, tagged
from trtcmp._core.graph.session import open_session
from trtcmp._core.inputs.prompts import builtin_prompts
from trtcmp._core.quantization.recipes import load_recipe, select_layers
from trtcmp._leaves.inspection.profiling import Ran
from trtcmp._leaves.ranking import savings, simulation
from trtcmp._leaves.ranking.groups import Ranking
from trtcmp._leaves.ranking.rank import rank_layers
from trtcmp._leaves.ranking.simulation import only_quantized
from trtcmp._leaves.tuning import rebuilding, trials
from trtcmp._leaves.tuning.bases import named_base
from trtcmp._leaves.tuning.report import summary
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._runtime.backends import open_engine

PLANTED = {"up_blocks.1.resnets.0.conv2", "down_blocks.0.resnets.0.conv2"}
FEW = {"search_samples": 2, "confirm_samples": 3}
TARGET_DB = 32
# Six layers of the miniature, so that ranking them is quick.
RECIPE = json.dumps(
    {"base": "stock", "ignored_layers": ["mid_block", "*_blocks.?.*samplers", "down_blocks.1", "up_blocks.0"]}
)


@torch.no_grad()
def planted():
    """Each of these layers ignores an input channel that is 300 times the others."""
    pipeline = unets.ddpm()
    for name in PLANTED:
        pipeline.unet.get_submodule(name.replace("conv2", "norm2")).bias[0] = 300
        pipeline.unet.get_submodule(name).weight[:, 0] = 0
    return pipeline


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stages_in_process(real_plans=False):
        yield


@pytest.fixture(scope="module")
def original(built):
    return built(planted, precision="int8", recipe=RECIPE, scheduler="ddim")


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bundle")


@pytest.fixture(scope="module")
def tuned(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    bundle = shutil.copytree(original, folder / "bundle")
    with stages_in_process(real_plans=False):
        return trtcmp.tune(bundle, "int8", min_psnr=TARGET_DB, out=folder / "out", **FEW)


def graph_hashes(folder, variant):
    manifest = open_bundle(folder).manifest
    unet = manifest.variants[variant].components["unet"]
    return [manifest.files[path].sha256 for path in (unet.onnx, unet.data)]


def rebuild(tuning, out, *more):
    words = shlex.split(tuning.rebuild_command)[1:]
    words[words.index("--out") + 1] = str(out)
    result = CliRunner().invoke(app, [*words, *more])
    assert result.exit_code == 0, result.exception


def test_the_planted_layers_rank_first_and_are_all_that_is_kept(tuned, original):
    assert {name for group in tuned.ranking[:2] for name in group.layers} == PLANTED
    assert tuned.trials[0].psnr_db.mean < TARGET_DB <= tuned.result.psnr_db.mean
    assert (tuned.verdict, tuned.variant, tuned.returned) == ("pass", "int8-32db", (0, 1))
    bundle, before = open_bundle(tuned.bundle), open_bundle(original).manifest
    unet = bundle.manifest.variants[tuned.variant].components["unet"]
    left = before.variants["int8"].components["unet"].quantized.keys() - PLANTED
    assert quantized_nodes(load_graph(bundle.file(unet.onnx)).graph).keys() == left
    layers = before.recorded["unet"].layers
    total = sum(layer.macs for layer in layers.values() if layer.kind != "attention")
    assert tuned.result.quantized_share == pytest.approx(sum(layers[name].macs for name in left) / total)
    assert bundle.file(unet.plan)
    compared = read_report(tuned.out).candidates[tuned.variant]
    assert compared.build.quantized_share == pytest.approx(tuned.result.quantized_share)
    assert "Kept 2 layers in 16 bits" in summary(tuned)


def test_the_bundle_gains_one_variant_and_nothing_else_changes(tuned, original):
    bundle, before = open_bundle(tuned.bundle), open_bundle(original).manifest
    after = bundle.manifest
    assert list(after.variants) == [*before.variants, tuned.variant]
    assert {name: after.variants[name] for name in before.variants} == before.variants
    assert before.files.items() <= after.files.items()
    assert not any(map(bundle.fault, after.files))
    on_disk = {str(path.relative_to(bundle.root)) for path in bundle.root.rglob("*") if path.is_file()}
    assert {path for path in on_disk if not path.endswith("lock")} == {*after.files, "manifest.json"}


def test_compare_finds_the_psnr_that_was_confirmed_on_unseen_seeds(tuned):
    seeds = tuned.result.psnr_db_by_seed
    assert not any(seeds.keys() & trial.psnr_db_by_seed.keys() for trial in tuned.trials[:-1])
    report = trtcmp.compare(tuned.bundle, "run", candidate=tuned.variant, seed=min(seeds), samples=len(seeds))
    actual = {sample.seed: sample.metrics["psnr_db"] for sample in report.candidates[tuned.variant].samples}
    assert actual == pytest.approx(seeds)


def test_the_recipe_rebuilds_the_same_graph_in_a_new_bundle(tuned):
    rebuild(tuned, "again", "--num-inference-steps", "3", "--scheduler", "ddim")
    assert graph_hashes("again", tuned.variant) == graph_hashes(tuned.bundle, tuned.variant)


def test_the_report_plots_every_trial(tuned):
    out = Path(tuned.recipe_file).parent
    assert (
        json.loads((out / "tune.json").read_text())["result"]["psnr_db"]["mean"] == tuned.result.psnr_db.mean
    )
    page = (out / "tune.html").read_text()
    for colour, purpose in (("c0", "search"), ("c1", "confirmation")):
        line = page.split(f'<g class="{colour}">')[1].split("</g>")[0]
        assert line.count("<circle") == sum(trial.purpose == purpose for trial in tuned.trials)


def test_a_budget_is_kept(bundle):
    share = 0.25
    tuning = trtcmp.tune(bundle, "int8", min_quantized=share, **FEW)
    assert tuning.variant == "int8-25pct"
    assert share <= tuning.result.quantized_share < tuning.trials[0].quantized_share
    assert tuning.result.psnr_db.mean > tuning.trials[0].psnr_db.mean


def test_an_unreachable_target_exits_1_with_the_best_found(bundle):
    options = ["--variant", "int8", "--min-psnr", "150", "--search-samples", "2", "--confirm-samples", "2"]
    result = CliRunner().invoke(app, ["tune", str(bundle), *options, "--out", "out"])
    assert result.exit_code == 1, result.exception
    assert "FAIL: 150 dB was not reached" in result.stdout
    assert json.loads(Path("out/tune.json").read_text())["result"]["psnr_db"]["mean"] > TARGET_DB
    manifest = open_bundle(bundle).manifest
    assert list(manifest.variants) == ["reference", "int8", "int8-closest"]
    assert manifest.variants["int8-closest"].components["unet"].quantized and manifest.why_failed(
        "int8-closest"
    )


def test_an_interrupted_search_leaves_the_bundle_alone_and_resumes(tuned, bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTCMP_CACHE", str(tmp_path / "cache"))  # so that it must calibrate again, too
    before, finished = (bundle / "manifest.json").read_bytes(), []

    def stopping(module, name, at):
        real = getattr(module, name)

        def call(*args):
            if finished.count(name) == at and not stopped.get(name):
                stopped[name] = True
                raise KeyboardInterrupt
            finished.append(name)
            return real(*args)

        return mock.patch.object(module, name, call)

    stopped = {}
    with stopping(simulation, "_mses", 3), stopping(trials, "_summed_up", 1):
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                trtcmp.tune(bundle, "int8", min_psnr=TARGET_DB, **FEW)
            assert (bundle / "manifest.json").read_bytes() == before
        tuning = trtcmp.tune(bundle, "int8", min_psnr=TARGET_DB, **FEW)
    assert finished.count("_mses") == len(tuning.ranking)
    assert finished.count("_summed_up") == len(tuning.trials)
    assert tuning.ranking == tuned.ranking
    assert [trial.psnr_db_by_seed for trial in tuning.trials] == [
        trial.psnr_db_by_seed for trial in tuned.trials
    ]


def test_a_trial_that_is_not_kept_is_removed_before_the_next_is_built(tuned, bundle):
    request = TuneRequest(TuneConfig.read(bundle=bundle, variant="int8", min_psnr=TARGET_DB))
    variant, graphs_on_disk = GraphBuilder.variant, []

    def counting(*args):
        built = variant(*args)
        graphs_on_disk.append(len(list(bundle.glob(".trtcmp/**/unet.onnx"))))
        return built

    with updating(bundle) as update, mock.patch.object(GraphBuilder, "variant", counting):
        builder, base = rebuilding.TrialBuilder(request, update), named_base(request, "int8")
        base.ranking = Ranking(list(tuned.ranking), 3, "multiply-adds", 0)
        for count in (1, 2, 3):
            builder.build(base.child_config(count), None, with_plan=False)
            if count == 1:
                builder.keep_latest("passed")
    assert graphs_on_disk == [1, 2, 2]


def test_other_weights_are_refused(bundle, saved):
    with pytest.raises(trtcmp.InputError, match="differs from the model of"):
        trtcmp.tune(bundle, "int8", min_psnr=TARGET_DB, model=saved(unets.ddpm), **FEW)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give a target"),
        ({"min_psnr": float("nan")}, "--min-psnr is nan"),
        ({"min_quantized": 90}, "--min-quantized is 90"),
        ({"min_quantized": 0.99}, "tuning only lowers that"),
        ({"min_psnr": 30, "variant": "reference"}, "not a variant that trtcmp quantized"),
        ({"min_psnr": 30, "variant": "int9"}, "Did you mean 'int8'"),
        ({"min_psnr": 30, "name": "int8"}, "would replace the variant int8"),
        ({"min_psnr": 30, "confirm_samples": 0}, "--confirm-samples is 0"),
        ({"min_psnr": 30, "prompts": "mine/notes.txt"}, "takes none"),
        ({"min_psnr": 30, "out": "mine"}, "not a tuning's"),
    ],
)
def test_bad_input_is_refused(original, options, message):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("a cat")
    with pytest.raises(trtcmp.InputError, match=message):
        trtcmp.tune(original, **{"variant": "int8"} | options)


@pytest.mark.parametrize(
    ("named", "message"),
    [({"unte": []}, "Did you mean 'unet'"), ({"unet": ["mid_block"]}, "has no 'mid_block'")],
)
def test_a_recipe_must_name_exact_layers(original, named, message):
    recorded = open_bundle(original).manifest.recorded
    with pytest.raises(trtcmp.InputError, match=message):
        select_layers(load_recipe({"unquantized_layers": named}), {"unet": "int8"}, recorded)


def test_with_tensorrt_a_layer_that_saves_no_time_ranks_above_its_error(tuned, original, tmp_path):
    useless = tuned.ranking[-1].layers[0]

    def profile(bundle, variant, component):
        names = [name for group in tuned.ranking for name in group.layers]
        times_ms = {name: 2.0 if variant == "reference" or name == useless else 1.0 for name in names}
        return None, {name: Ran(precision="int8", time_ms=ms) for name, ms in times_ms.items()}

    request = TuneRequest(TuneConfig.read(bundle=original, variant="int8", min_psnr=TARGET_DB))
    with (
        mock.patch.multiple(savings, profile_component=profile, files_to_run=lambda *_: {}),
        mock.patch("trtcmp._runtime.host_pipeline.runtime_device", lambda _: torch.device("cpu")),
    ):
        actual = rank_layers(
            replace(request.run_config("int8"), runtime="tensorrt"), request.samples("fitting", 2), 100
        )
    assert actual.work == "profiled time"
    assert [group.layers[0] for group in actual.groups].index(useless) <= 2


@pytest.fixture(scope="module")
def prompted(saved, tmp_path_factory):
    """Corrected FP8 with attention, calibrated on a file that has since gone."""
    folder = tmp_path_factory.mktemp("prompted")
    prompts = folder / "prompts.json"
    prompts.write_text(json.dumps(["a cat", {"prompt": "a dog", "negative": "blur", "seed": 2_000_000_000}]))
    recipe = {"fp8_attention": True, "corrections": ["bias", "rounding"], "ignored_layers": ["*_blocks.?.*s"]}
    options = {"precision": "fp8", "recipe": recipe, "num_inference_steps": 2, "calibration_steps": 3}
    # On so little calibration, chance would decide whether a correction is kept.
    with mock.patch("trtcmp._core.quantization.corrections._drift_rms", side_effect=cycle([2.0, 1.0])):
        bundle = build(saved(unets.sd21), folder / "bundle", calibration_prompts=prompts, **options)
    prompts.unlink()
    return bundle


def test_seeds_and_prompts_stay_apart(prompted):
    request = TuneRequest(TuneConfig.read(bundle=prompted, variant="fp8", min_psnr=30))
    searching = [*request.samples("fitting", 8), *request.samples("search", 8)]
    confirming = [*request.samples("confirmation", 16), *request.samples("confirmation", 16, 1)]
    seeds = [
        sample.seed
        for sample in [*searching, *confirming, *request.run_config("fp8").variant.calibration.samples]
    ]
    assert len(set(seeds)) == len(seeds) and min(seeds) >= 1_000_000_000
    assert not {sample.prompt for sample in searching} & {sample.prompt for sample in confirming}
    assert not set(request.prompts) & {*builtin_prompts("calibration"), *builtin_prompts("evaluation")}


def test_a_corrected_variant_is_tuned_on_its_own_calibration(prompted, tmp_path):
    bundle = shutil.copytree(prompted, tmp_path / "bundle")
    tuning = trtcmp.tune(bundle, "fp8", min_quantized=0.02, groups=4, rank_samples=1, confirm_samples=1)
    variants = open_bundle(bundle).manifest.variants
    assert len(tuning.ranking) == 4 and tuning.returned
    assert variants[tuning.variant].calibration.with_(prompts="prompts.json") == variants["fp8"].calibration
    shipped = open_bundle(bundle).manifest
    rebuild(tuning, bundle)
    assert open_bundle(bundle).manifest.files == shipped.files


def test_the_simulation_computes_as_the_graph_does(prompted):
    bundle, unet = open_bundle(prompted), unets.sd21().unet
    component = bundle.manifest.variants["fp8"].components["unet"]
    assert [trial.kept for trial in component.corrections.values()] == [True, True]
    call = golden_calls(bundle, "unet")[0]
    expected = open_engine(bundle, component, "onnxruntime").run(call.inputs)["output"].float()
    graph, scales = load_graph(bundle.file(component.onnx)).graph, load_file(bundle.file(component.scales))

    @torch.no_grad()
    def error(names):
        with only_quantized(unet, names, component.quantized, graph, scales):
            return (unet(**call.inputs).sample - expected).norm()

    attentions = [name for name in component.quantized if f"{name}.query_scale" in scales]
    assert attentions and error(attentions) != error([])

    # Each layer alone, since over the whole model one flipped rounding cascades.
    onnx, layers = (
        bundle.file(component.onnx),
        [name for name in component.quantized if name not in attentions],
    )
    model = load_graph(onnx)
    assert layers
    for name in layers:
        module, span = unet.get_submodule(name), layer_span(tagged(model.graph, LAYER)[name][0])
        shape = (2, module.weight.shape[1], 4, 4) if module.weight.ndim == 4 else (2, 4, module.in_features)
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        layer_model = subgraph(model, span.inputs, [span.output])
        for value in (*layer_model.graph.inputs, *layer_model.graph.outputs):
            value.type = ir.TensorType(ir.DataType.FLOAT16)
        (answer,) = open_session(layer_model, onnx.parent, optimize=False).run(
            None, {span.inputs[0].name: x.numpy()}
        )
        with torch.no_grad():
            unquantized = (module(x) - torch.from_numpy(answer)).norm()
            with only_quantized(unet, [name], component.quantized, graph, scales):
                assert (module(x) - torch.from_numpy(answer)).norm() < 0.05 * unquantized, name


def test_nothing_is_reused_for_an_image_that_was_edited_in_place(built):
    def setting(colour):
        Image.new("RGB", (size, size), colour).save("image.png")
        config = TuneConfig.read(bundle=bundle, variant="reference", computed_steps=1, image="image.png")
        return trials.setting_of(TuneRequest(config))

    bundle = built(unets.sd15, precision="none")
    size = open_bundle(bundle).manifest.served["height"][0]
    assert setting("red") == setting("red") != setting("blue")
