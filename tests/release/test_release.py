"""What each release offered still works, and what it stored still opens. record.py wrote it down."""

import functools
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import trtcmp
from harness import torchrun
from harness.building import stages_in_process
from tests.release.record import interface
from tests.support.stock import command, saved_image
from trtcmp._bundle.bundle import open_bundle

RELEASES = ("d4d4069", "bd22694")


def only(release):
    return pytest.mark.parametrize("released", [release], indirect=True)


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    @functools.cache
    def unpack(release):
        with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as files:
            files.extractall(folder := tmp_path_factory.mktemp(release))
        return folder

    return unpack


@pytest.fixture(autouse=True, params=RELEASES)
def released(request, unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(unpacked(request.param), tmp_path / "release"))
    with stages_in_process(real_plans=False):
        yield


# CHANGELOG.md has the new gate. A runtime of None leaves it to the environment, and then is "auto" as before.
NEW_DEFAULTS = {
    ("compare", "gate"): "'auto'",
    ("compare", "runtime"): "None",
    ("tune", "runtime"): "None",
    ("tune", "variant"): "None",  # which was required
}


def stored(path):
    return json.loads(Path(path).read_text())


def holds(actual, expected):
    """Whether `actual` has everything that `expected` has."""
    if isinstance(expected, dict):
        return all(holds(actual[key], item) for key, item in expected.items())
    if isinstance(expected, list):
        return all(holds(*pair) for pair in zip(actual, expected, strict=True))
    return actual == expected


def files_of(variant):
    return {
        name: file
        for name, file in stored("bundle/manifest.json")["files"].items()
        if name.startswith(variant)
    }


def test_every_name_argument_and_flag_is_still_there():
    then, now = stored("interface.json"), interface()
    assert set(then["names"]) <= set(now["names"])
    for name, parameters in then["functions"].items():
        current = now["functions"][name]
        for parameter, (kind, default) in parameters.items():
            assert current[parameter] == [kind, NEW_DEFAULTS.get((name, parameter), default)], (
                name,
                parameter,
            )
        by_place = [
            parameter for parameter, (kind, _) in parameters.items() if kind == "POSITIONAL_OR_KEYWORD"
        ]
        assert list(current)[: len(by_place)] == by_place
    for name, flags in then["commands"].items():
        assert flags.items() <= now["commands"][name].items(), name


def test_its_bundle_makes_the_same_images_and_its_run_is_a_baseline():
    report = trtcmp.compare("bundle", "again", samples=4, model="model", baseline="run", layers=True)
    assert np.abs(saved_image(Path("again")) - saved_image(Path("run"))).max() <= 1
    then = stored("run/report.json")["candidates"]["int8"]
    assert report.candidates["int8"].metrics["psnr_db"].mean == pytest.approx(
        then["metrics"]["psnr_db"]["mean"], abs=2
    )
    assert {layer.name for layer in report.candidates["int8"].layers} == {
        row["name"] for row in then["layers"]
    }


def test_its_run_still_vouches_for_its_bundle():
    assert command("verify", "bundle", "--report", "run", "--graphs") == 0
    assert command("verify", "packed") == 0
    assert command("inspect", "packed") == 0


@only("d4d4069")
def test_what_has_no_fingerprint_says_so(capsys):
    assert command("verify", "bundle", "--report", "run", "--graphs") == 0
    assert "not checked" in capsys.readouterr().out
    trtcmp.compare("bundle", "again", samples=4, model="model", baseline="run")
    assert "was not checked: the run does not record the model's fingerprint" in capsys.readouterr().err
    trtcmp.pack("bundle", "copy", model="model")
    manifest = stored("copy/manifest.json")
    del manifest["source"]["fingerprint"]
    Path("copy/manifest.json").write_text(json.dumps(manifest))
    assert command("verify", "copy", "--report", "again", "--graphs") == 0
    assert "the bundle does not record the model's fingerprint" in " ".join(capsys.readouterr().out.split())


def test_its_manifests_migrate_whole_and_are_never_written_to():
    for path in Path().glob("*/manifest.json"):
        text, then = path.read_text(), stored(path)
        now = open_bundle(path.parent).manifest.model_dump(mode="json")
        assert (path.read_text(), then.pop("format_version"), now["format_version"]) == (text, 1, 2)
        for old, new in (("fingerprint", "fingerprint"), ("origins", "files"), ("lora_fits", "lora_matches")):
            then["source"] |= {new: then.pop(old)} if old in then else {}
        for gone in ("controlnet", "more_controlnets", "allow_pickle", "trust_remote_code"):
            assert not then["source"].pop(gone, None)
        for name, variant in then["variants"].items():
            skipped = (variant.get("skipping") or {}).pop("source", "reference")
            variant["parent"] = None if name == "reference" else skipped
            for component in variant["components"].values():
                del component["basis"]
                if component.get("split"):
                    component["macs"] = component["split"].pop("macs")
        assert holds(now, then), path
        assert not any(v.has_stale_schedule for v in open_bundle(path.parent).manifest.variants.values())


def test_its_bundle_generates_and_packs():
    assert trtcmp.generate("bundle", "images", model="model", samples=2) and Path("images/0000.png").exists()
    trtcmp.pack("bundle", "copy", model="model")
    assert len(trtcmp.load("copy")().images) == 2


def test_tuning_it_keeps_its_reference_and_its_variant():
    before = files_of(("reference/", "int8/"))
    tuning = trtcmp.tune("bundle", "int8", min_quantized=0.5, model="model", groups=3, confirm_samples=2)
    assert files_of(("reference/", "int8/")) == before and files_of(tuning.variant)


@only("d4d4069")
def test_a_build_brings_the_reference_up_to_date_and_derives_the_other_variants_again():
    before = files_of("int8/"), files_of("reference/unet.onnx")
    trtcmp.build("model", "bundle", precision="fp8", recipe="stock", calibration_size=2)
    assert (
        files_of("int8/").keys() >= before[0].keys()
        and files_of("int8/") != before[0]
        and files_of("reference/unet.onnx") != before[1]
    )
    report = trtcmp.compare("bundle", "again", samples=2, layers=True, gate="none")
    assert all(candidate.metrics["psnr_db"].min > 25 for candidate in report.candidates.values())


def assert_same_images(run, stored_run, variant):
    """A level or two allows for another CPU's rounding. Another seed or adapter is tens of levels away."""
    for index in range(2):
        now, then = (saved_image(Path(folder), index, variant) for folder in (run, stored_run))
        assert np.abs(now - then).mean() < 2


@only("bd22694")
def test_its_swappable_variant_takes_the_same_adapter():
    for bundle, model in (("swappable", "flux"), ("swappable-packed", None)):
        trtcmp.compare(bundle, f"{bundle}-again", samples=2, model=model, lora="lora.safetensors")
        assert_same_images(f"{bundle}-again", "swappable-run", "fp8")
        assert command("verify", bundle, "--report", "swappable-run", "--graphs") == 0


@only("bd22694")
def test_its_skipping_variant_skips_the_same_steps():
    report = trtcmp.compare("skipping", "again", samples=2, model="flux", candidate="fast")
    assert report.candidates["fast"].engine_calls == 4
    assert_same_images("again", "skipping-run", "fast")
    assert command("verify", "skipping", "--variant", "fast", "--report", "skipping-run", "--graphs") == 0


@pytest.mark.slow
@only("bd22694")
def test_its_split_variant_runs_on_two_ranks():
    bundle, model, run = (Path(name).absolute() for name in ("split", "flux", "again"))
    done = torchrun.run(2, "-m", "trtcmp", "compare", bundle, "--model", model, "--out", run, "--samples", 2)
    assert done.returncode == 0, done.stderr
    assert_same_images(run, "split-run", "fp8")
    assert command("verify", "split", "--report", "split-run", "--graphs") == 0
