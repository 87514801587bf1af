"""What `compare --layers` advises, and whether following it helps."""

import shlex
import shutil

import pytest

import trtcmp
from harness.building import build, stages_in_process
from miniatures import planted, unets
from miniatures.adapters import random_lora
from tests.support.stock import command
from trtcmp._bundle.bundle import open_bundle
from trtcmp._compare.layers import worst_sample
from trtcmp._config.sampling import Sample
from trtcmp._core.loaders.lora_files import find_loras
from trtcmp._core.metrics.schema import SampleResult
from trtcmp._leaves.diagnosis import advice
from trtcmp._leaves.ranking.groups import LayerGroup, Ranking, by_way_of_fp8
from trtcmp._leaves.ranking.simulation import Simulation
from trtcmp._runtime.config import RunConfig

ON_CPU = {"runtime": "onnxruntime", "gate": "none"}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(advice, "_EFFORTS", [advice.Effort(100, 1, 4)])
    with stages_in_process(real_plans=False):
        yield


def quantized(bundle, variant):
    components = open_bundle(bundle).manifest.variants[variant].components
    return {name for component in components.values() for name in component.quantized}


def follow(line):
    program, *words = shlex.split(line)
    assert program == "trtcmp" and command(*words) == 0


@pytest.mark.slow
def test_the_printed_command_adds_a_variant_with_the_expected_gain(saved, tmp_path, capsys):
    bundle = tmp_path / "my bundle"
    build(saved(planted.unet), bundle, ignored_layers="down_blocks", calibration_size=3, **planted.OPTIONS)
    before = open_bundle(bundle).manifest
    capsys.readouterr()
    assert (
        command("compare", bundle, "--out", tmp_path / "run", "--layers", "--samples", 3, "--gate", "none")
        == 0
    )
    shown = capsys.readouterr().out
    (line,) = (line for line in shown.splitlines() if "trtcmp build" in line)
    follow(line)

    after = open_bundle(bundle).manifest
    assert after.variants.keys() - before.variants.keys() == {"int8-mixed"}
    assert all(after.variants[name] == variant for name, variant in before.variants.items())
    assert quantized(bundle, "int8") ^ quantized(bundle, "int8-mixed") == {planted.UNET_LAYER}
    assert after.variants["int8-mixed"].calibration == before.variants["int8"].calibration
    judged = trtcmp.compare(bundle, tmp_path / "after", samples=4, **ON_CPU).candidates
    gain_db = judged["int8-mixed"].metrics["psnr_db"].mean - judged["int8"].metrics["psnr_db"].mean
    printed_db = float(" ".join(shown.split()).split("Expected gain: ")[1].split()[0])
    assert gain_db > 10 and printed_db == pytest.approx(gain_db, rel=0.25)
    assert (judged["int8"].layers, judged["int8"].layer_summary) == ((), None)


@pytest.mark.slow
def test_a_variant_that_skips_steps_gets_both_commands(built, tmp_path):
    options = {"scheduler": "ddim", "num_inference_steps": 4, "ignored_layers": "down_blocks,mid_block"}
    bundle = shutil.copytree(built(planted.unet, **options, **planted.OPTIONS), tmp_path / "bundle")
    few = {"fit_samples": 2, "search_samples": 2, "confirm_samples": 2}
    trtcmp.tune(bundle, "int8", computed_steps=3, name="quick", out=tmp_path / "tuning", **few)
    report = trtcmp.compare(bundle, tmp_path / "run", candidate="quick", samples=2, layers=True, **ON_CPU)
    summary = report.candidates["quick"].layer_summary
    assert summary.suggestion == planted.UNET_LAYER
    build_line, tune_line = summary.commands
    follow(build_line)
    follow(f"{tune_line} --out {tmp_path / 'refit'}")
    skipping = open_bundle(bundle).manifest.variants["int8-mixed-3calls"].skipping
    assert (skipping.computed_steps, skipping.steps) == (3, 4)
    assert quantized(bundle, "quick") - quantized(bundle, "int8-mixed-3calls") == {planted.UNET_LAYER}


@pytest.mark.slow
def test_the_simulation_follows_a_swapped_lora(built, tmp_path):
    bundle = open_bundle(
        built(unets.sd15, swap_lora=True, scheduler="pndm", precision="fp8,int8", recipe="dynamic")
    )
    loras = find_loras([random_lora(unets.sd15(), ["unet"], tmp_path / "style.safetensors")], {"unet"}, False)
    layers, samples = [("unet", name) for name in quantized(bundle.root, "int8")], [Sample(0, 0, "a cat")]
    plain, merged = (
        Simulation(RunConfig(bundle, "int8", bundle.sampling, "onnxruntime", loras=swapped), samples)
        for swapped in ((), loras)
    )
    without, expected, actual = (
        simulation.generate(names, samples)[0].frames
        for simulation, names in ((plain, ()), (merged, ()), (merged, layers))
    )
    assert 0 < 3 * abs(actual - expected).mean() < abs(without - expected).mean()


@pytest.fixture(scope="module")
def few_layers(built):
    """Four convolutions of one shape, none of them planted."""
    recipe = '{"base": "stock", "ignored_layers": ["down_blocks", "up_blocks", "attentions"]}'
    return built(unets.ddpm, precision="int8", recipe=recipe, scheduler="ddim", target="sm89")


def test_the_worst_sample_is_diagnosed_unless_another_is_named(few_layers, tmp_path):
    def diagnosed(**options):
        return trtcmp.compare(few_layers, tmp_path, samples=4, layers=True, **ON_CPU, **options).candidates[
            "int8"
        ]

    candidate = diagnosed()
    *_, best = by_psnr = sorted(candidate.samples, key=lambda sample: sample.metrics["psnr_db"])
    assert candidate.layer_summary.sample == by_psnr[0].index
    assert diagnosed(layers_sample=best.index).layer_summary.sample == best.index


def test_a_choice_that_gains_nothing_on_other_samples_is_not_advised(few_layers, tmp_path, monkeypatch):
    monkeypatch.setattr(advice, "standing_out", lambda groups: [min(groups, key=lambda group: group.mse)])
    report = trtcmp.compare(few_layers, tmp_path, samples=1, layers=True, **ON_CPU)
    summary, shown = report.candidates["int8"].layer_summary, (tmp_path / "summary.md").read_text()
    assert (summary.suggestion, summary.commands, summary.expected_gain_db) == (None, (), None)
    assert "No layer stands out" in shown and "trtcmp build" not in shown


def test_a_pack_gets_its_layer_diffs_and_says_why_it_has_no_ranking(few_layers, tmp_path):
    assert command("pack", few_layers, "--out", tmp_path / "pack") == 0
    report = trtcmp.compare(tmp_path / "pack", tmp_path / "run", samples=1, layers=True, **ON_CPU)
    candidate = report.candidates["int8"]
    assert candidate.layers[0].own_relative_l2 > 0 and not candidate.layer_summary.commands
    assert any("could not be ranked" in note for note in report.notes)


@pytest.mark.parametrize("options", [{"layers_sample": 0}, {"layers": True, "layers_sample": 2}])
def test_a_sample_that_cannot_be_diagnosed_is_refused(few_layers, tmp_path, options):
    with pytest.raises(trtcmp.InputError, match="--layers-sample"):
        trtcmp.compare(few_layers, tmp_path / "run", samples=2, **ON_CPU, **options)
    assert not (tmp_path / "run").exists()


def test_a_failure_is_worse_than_a_ruin_and_a_ruin_than_a_low_psnr():
    outcomes = [
        {"metrics": None, "blanked": True},
        {"metrics": {"psnr_db": 46}},
        {"metrics": {"psnr_db": 30}},
        {"metrics": {"psnr_db": 35}, "ruin": "is nearly black"},
        {"metrics": None, "failure": "NaN"},
    ]
    unset = dict.fromkeys(["prompt", "file", "reference_file"])
    results = [SampleResult(index=n, seed=n, **unset, **outcome) for n, outcome in enumerate(outcomes)]
    assert [worst_sample(results[: count + 1]) for count in range(5)] == [0, 1, 2, 3, 4]


def groups_of(*errors_and_savings):
    return [
        LayerGroup(component="unet", layers=(str(n),), macs_share=saving, mse=mse, saving=saving)
        for n, (mse, saving) in enumerate(errors_and_savings)
    ]


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(0.1, 0.1)] * 10, []),  # every layer costs what it saves
        ([(0.4, 0.01), (0.3, 0.49), (0.3, 0.5)], ["0"]),
        ([(0.9, 0.6), (0.1, 0.4)], ["0"]),  # most of the error is worth any saving
        ([(0.45, 0.2), (0.45, 0.25), (0.1, 0.55)], ["0"]),  # the second would give up too much
        ([(0.001, 0), (0.499, 0.5), (0.5, 0.5)], []),  # free to keep, but it changes nothing
    ],
)
def test_a_layer_stands_out_by_its_error_for_its_saving(groups, expected):
    ranking = Ranking(groups_of(*groups), len(groups) - 1, "multiply-adds", 0)
    assert [group.label for group in advice.standing_out(advice.whole_groups(ranking))] == expected


def test_both_steps_of_an_nvfp4_group_count_as_one():
    steps = [step for group in groups_of((3, 0.2), (1, 0.2)) for step in by_way_of_fp8(group)]
    groups = advice.whole_groups(Ranking(steps, 3, "multiply-adds", 0))
    assert [group.mse for group in groups] == pytest.approx([0.75, 0.25])


def test_something_always_stays_quantized(few_layers):
    bundle = open_bundle(few_layers)
    layers = [("unet", name) for name in bundle.manifest.variants["int8"].components["unet"].quantized]
    run_config = RunConfig(bundle, "int8", bundle.sampling, "onnxruntime")
    assert advice.ignorable(run_config, layers) == tuple(layers[:-1])
