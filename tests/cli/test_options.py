"""Flags, variables, printed commands and the Python signatures all follow the configs."""

import inspect
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

import trtcmp
from tests.support.flags import config_of
from trtcmp import InputError
from trtcmp._cli.commands import COMMANDS
from trtcmp._config.base import SAMPLING
from trtcmp._config.commands import CONFIGS, BuildConfig, CompareConfig, LoadConfig, ScoreConfig
from trtcmp._config.options import Text
from trtcmp._config.sampling import FILE_FIELDS


def parsed(line):
    return config_of(*shlex.split(line))


@pytest.mark.parametrize("name", ["build", "compare", "tune", "load", "generate", "pack"])
def test_a_function_has_its_configs_options(name):
    config, parameters = CONFIGS.get(name, LoadConfig), inspect.signature(getattr(trtcmp, name)).parameters
    assert ("sampling" in parameters) == bool(config.sampling_options)
    assert parameters.keys() | {"sampling"} == config.model_fields.keys()


def test_every_command_has_a_config():
    assert list(COMMANDS) == list(CONFIGS)


def test_the_sampling_options_that_name_files():
    assert tuple(option.name for option in SAMPLING if option.kind is Text.PATH) == FILE_FIELDS


@pytest.mark.parametrize(
    ("command", "name", "first", "second"),
    [
        ("build", "precision", "fp8", "int8"),
        ("build", "components", "vae_decoder", "text_encoder"),
        ("compare", "require", "plan", "latency,memory"),
        ("compare", "perceptual", "dinov2", "lpips"),
    ],
)
def test_a_list_takes_every_use_of_its_flag(command, name, first, second):
    config = parsed(f"{command} x --{name} {first} --{name} {second}")
    assert getattr(config, name) == (first, *second.split(","))


def test_another_flag_keeps_its_last_value():
    config = parsed("compare b --seed 1 --seed 2 --gate good --gate strict")
    assert (config.seed, config.gate) == (2, "strict")


def test_a_variable_replaces_the_default_and_nothing_else(monkeypatch):
    monkeypatch.setenv("TRTCMP_REQUIRE", "plan, latency")
    monkeypatch.setenv("TRTCMP_RUNTIME", "tensorrt")
    for config in (parsed("compare b"), CompareConfig.read(bundle="b", require=None)):
        assert (config.require, config.runtime) == (("plan", "latency"), "tensorrt")
    flags = parsed("compare b --require '' --runtime auto")
    assert flags == CompareConfig.read(bundle="b", require=[], runtime="auto")
    assert (flags.require, flags.runtime) == ((), "auto")


def test_flags_and_python_values_give_one_frozen_config():
    flags = "--precision fp8,int8 --height-range 16:32 --component-precision vae_decoder=fp32 --height 16"
    values = {"precision": ["fp8", "int8"], "height_range": (16, 32), "height": np.int64(16)}
    config = BuildConfig.read(model="m", component_precision={"vae_decoder": "fp32"}, **values)
    assert config == parsed(f"build m {flags}") and config.sampling == {"height": 16}
    with pytest.raises(ValidationError, match="frozen"):
        config.force = True


def test_a_printed_command_gives_the_same_options_again(monkeypatch):
    monkeypatch.setenv("TRTCMP_RUNTIME", "tensorrt")
    values = {
        "prompt": ("a cat, sitting", "it's a dog"),
        "seed": 3,
        "runtime": "auto",
        "min_psnr": 0.0,
        "layers": True,
        "vae_tiling": False,
        "pipeline_args": {"eta": 0.5, "mode": "1"},
    }
    line = CompareConfig.command_line("b", values=values | {"model": object(), "views": 1})
    again = parsed(line.removeprefix("trtcmp")).flat()
    assert {name: again[name] for name in values} == values
    assert "--model" not in line and "--views" not in line


def test_a_printed_command_repeats_no_argument():
    line = ScoreConfig.command_line("a", "b", values={"reference": "a", "as_json": True})
    assert line == "trtcmp score a b --json"


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("compare", {"measure_runs": 0}, "--measure-runs is 0, but must be 1 or more"),
        ("compare", {"warmup_runs": -1}, "--warmup-runs is -1, but must be 0 or more"),
        ("tune", {"rank_samples": 10_001}, "--rank-samples is 10001, but must be from 1 to 10000"),
        ("compare", {"workers": 0}, "--workers is 0, but must be from 1 to 1024"),
        ("build", {"calibration_budget": float("nan")}, "--calibration-budget is nan, but must be 0 or"),
        ("tune", {"groups": 1}, "--groups is 1, but must be 2 or more"),
        ("compare", {"samples": [3]}, r"--samples is \[3\], but must be a whole number"),
        ("compare", {"noise_floor": "perhaps"}, "--noise-floor is 'perhaps', but must be true or false"),
        ("compare", {"min_pnsr": 3}, "compare has no option 'min_pnsr'. Did you mean 'min_psnr'"),
        ("pack", {"slimm": True}, "pack has no option 'slimm'. Did you mean 'slim'"),
        ("load", {"hieght": 8}, "load has no option 'hieght'. Did you mean 'height'"),
        ("generate", {"pipeline_args": {"eta": float("inf")}}, "--pipeline-arg has inf or nan"),
        ("generate", {"pipeline_args": "eta=1"}, "--pipeline-arg is 'eta=1', but must be"),
        ("generate", {"prompt": 7}, "--prompt is 7, but must be text, or a list"),
        ("generate", {"height": 0}, "--height is 0, but must be from 1 to 16384"),
        ("build", {"precision": 8}, "--precision is 8, but must be text"),
        ("build", {"batch_range": (4, 1)}, "--batch-range is .*, but must be LEAST:MOST"),
        ("build", {"lora": [("a", "b", "c")]}, "--lora is .*, but must be of the form LORA"),
    ],
)
def test_python_is_held_to_the_same_rules_before_any_work(function, options, message):
    with pytest.raises(InputError, match=message):
        getattr(trtcmp, function)("no such bundle", "other", **options)


def test_the_reference_page_and_the_signatures_are_up_to_date():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs/make_commands.py"))
    for path, text in ((script["PAGE"], script["page"]()), (script["STUBS"], script["stubs"]())):
        assert path.read_text(encoding="utf-8") == text, "Run python docs/make_commands.py"
