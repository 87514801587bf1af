"""One comparison at several sizes and with several adapters."""

import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import trtcmp
from miniatures import image_transformers, unets
from miniatures.adapters import random_lora
from tests.support.ray_token import TOKEN
from tests.support.stock import PROMPT, command, stock_image
from trtcmp import InputError
from trtcmp._compare.run_folder import read_report
from trtcmp._leaves.lora_swap import EngineWeights

QUICK = {"samples": 1, "gate": "none", "prompt": PROMPT}


@pytest.fixture(scope="module")
def bundle(built):
    sizes = {"width": 16, "height": 16, "width_range": "8:24", "height_range": "16:24"}
    return built(unets.sd15, swap_lora=True, precision="int8", recipe="stock", **sizes)


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    random_lora(unets.sd15(), ["unet"], folder / "Ink <b>.safetensors")
    return folder


@pytest.fixture(scope="module")
def run(bundle, loras, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trtcmp.compare(bundle, folder, sizes="24x16,16x16", lora_dir=loras, **QUICK)
    return folder


def pixels(path):
    return np.asarray(Image.open(path))


def test_each_row_holds_what_diffusers_makes_at_its_size_and_with_its_adapter(run, loras):
    report = read_report(run)
    candidate = report.candidates["int8"]
    assert (report.size, len(candidate.samples)) == ("16x16", 1)
    assert [(row.size, row.lora) for row in candidate.rows] == [
        ("24x16", None),
        ("16x16", "Ink <b>"),
        ("24x16", "Ink <b>"),
        ("8x16", None),
        ("24x24", None),
    ]
    plain, adapted = unets.sd15(), unets.sd15()
    adapted.load_lora_weights(loras / "Ink <b>.safetensors")
    for row in candidate.rows:
        width, height = map(int, row.size.split("x"))
        reference, actual = pixels(run / row.samples[0].reference_file), pixels(run / row.samples[0].file)
        expected = stock_image(adapted if row.lora else plain, width=width, height=height)
        assert np.abs(reference.astype(int) - expected).max() <= 2, row.name
        assert row.metrics["psnr_db"].mean == pytest.approx(peak_signal_noise_ratio(reference, actual))


@pytest.mark.slow
def test_workers_make_the_same_rows(bundle, run, loras, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)  # or Ray would write one to ~/.ray
    monkeypatch.setenv("TRTCMP_REFERENCE_CACHE_GIB", "0")
    monkeypatch.setattr("trtcmp._compare.outputs.make_batch", lambda *_: pytest.fail("the driver made one"))
    report = trtcmp.compare(bundle, tmp_path, sizes="24x16,16x16", lora_dir=loras, workers=2, **QUICK)
    assert report.candidates["int8"].rows == read_report(run).candidates["int8"].rows


def test_one_bad_row_fails_the_run_in_every_report(bundle, run, loras, tmp_path, capsys):
    rows = sorted(read_report(run).candidates["int8"].rows, key=lambda row: row.metrics["psnr_db"].mean)
    worst = rows[0]
    others = [rows[1], read_report(run).candidates["int8"]]
    limit = (worst.metrics["psnr_db"].mean + min(row.metrics["psnr_db"].mean for row in others)) / 2
    copy = shutil.copytree(run, tmp_path / "run")
    flags = ["--sizes", "24x16,16x16", "--lora-dir", loras, "--prompt", PROMPT, "--gate", "none"]
    assert command("compare", bundle, "--out", copy, *flags, "--min-psnr", limit) == 1
    said = capsys.readouterr()
    assert "Sampling" not in said.err and "24x24" in said.out and "Ink <b>" in said.out
    report = read_report(copy)
    assert report.reason.startswith(f"int8: {worst.name}, mean PSNR is")
    assert report.recommendation.variant is None
    cases = ElementTree.parse(copy / "junit.xml").iter("testcase")
    failed = {case.get("name"): case.find("failure") is not None for case in cases}
    assert [failed[row.name] for row in rows] == [True, False, False, False, False]
    assert "| int8 | 24x16 | Ink \\<b\\> | 1 |" in (copy / "summary.md").read_text()
    page = (copy / "report.html").read_text()
    assert "at 24x16 with Ink &lt;b&gt;" in page and "Ink <b>" not in page
    assert f"--width {worst.size.partition('x')[0]}" in report.next_step.command


def test_verify_says_which_sizes_and_adapters_it_vouches_for(bundle, run, tmp_path):
    vouched, unchecked = trtcmp.verify(bundle, report=run, graphs=True).notes
    assert "1 sample at 24x16 with Ink <b>, 1 sample at 8x16, 1 sample at 24x24" in vouched
    assert unchecked.startswith("No quality was checked")
    report = read_report(run)
    main_row = report.candidates["int8"].with_(rows=(), gates=tuple(report.candidates["int8"].main_gates))
    (tmp_path / "report.json").write_text(report.with_(candidates={"int8": main_row}).model_dump_json())
    *_, sizes, adapters = trtcmp.verify(bundle, report=tmp_path, graphs=True).notes
    assert "serves 8x16 to 24x24, but was judged only at 16x16" in sizes and "judged with none" in adapters


def test_the_first_size_is_the_main_one_and_a_baseline_may_lack_rows(bundle, tmp_path):
    options = QUICK | {"samples": 5}
    earlier = trtcmp.compare(bundle, tmp_path / "a", sizes="8x16", **options)
    candidate = earlier.candidates["int8"]
    assert Image.open(tmp_path / "a" / candidate.samples[0].file).size == (8, 16)
    assert [(row.size, len(row.samples)) for row in candidate.rows] == [("24x24", 4)]
    options |= {"sizes": "8x16,16x24", "baseline": tmp_path / "a", "require": "baseline"}
    later = trtcmp.compare(bundle, shutil.copytree(tmp_path / "a", tmp_path / "b"), **options)
    assert later.verdict == "pass"
    statuses = {row.size: row.gates[-1].status for row in later.candidates["int8"].rows}
    assert statuses == {"16x24": "not measured", "24x24": "pass"}


def test_an_adapter_that_a_variant_refuses_fails_its_row(bundle, loras, tmp_path, monkeypatch):
    def refuse(*_):
        raise InputError("It is too strong.")

    monkeypatch.setattr(EngineWeights, "_quantized", refuse)
    report = trtcmp.compare(bundle, tmp_path, lora_dir=loras, **QUICK)
    assert report.verdict == "fail" and "with Ink <b>" in report.reason and "too strong" in report.reason


def test_a_size_that_the_pipeline_rounds_is_refused(built, tmp_path):
    options = {"height": 16, "width": 16, "width_range": "16:32", "precision": "none"}
    bundle = built(image_transformers.flux, **options)
    with pytest.raises(InputError, match=r"--sizes has 17x16.* changes that to 16"):
        trtcmp.compare(bundle, tmp_path, sizes="17x16", candidate="reference", **QUICK)


def test_starting_latents_rule_out_the_ends_of_the_ranges(bundle, tmp_path):
    side = 16 // unets.sd15().vae_scale_factor
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).normal(size=(1, 4, side, side)))
    report = trtcmp.compare(bundle, tmp_path / "run", latents=tmp_path / "noise.npy", **QUICK)
    assert not report.candidates["int8"].rows
    assert sum(note.startswith("Nothing was judged at") for note in report.notes) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": "16"}, "must be WIDTHxHEIGHT"),
        ({"sizes": "16x16,0x16"}, "must be WIDTHxHEIGHT"),
        ({"sizes": "16x16,32x16"}, "serve 8 to 24"),
        ({"sizes": "16x16,17x16"}, "--sizes has 17x16"),
        ({"lora_dir": "absent"}, "not a folder"),
        ({"lora_dir": "."}, "holds no .safetensors"),
    ],
)
def test_what_cannot_be_judged_is_refused_before_any_sample(bundle, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        trtcmp.compare(bundle, "run", **QUICK | options)
    assert not (tmp_path / "run").exists()
