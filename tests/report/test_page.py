import base64
import io
import os
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import pytest
from PIL import Image

from harness.browser import find_chromium, open_browser
from harness.reports import HOSTILE, judge, make_report, picture, report_of, save, with_advice, with_diagnosis
from trtcmp._compare.run_folder import write_reports
from trtcmp._core.metrics.schema import BuildFacts
from trtcmp._leaves.report import wording


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if find_chromium() is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium on PATH")
    with open_browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


def show(tab, report, run):
    write_reports(report, run)
    tab.open(run / "report.html")
    assert not tab.seen("Runtime.exceptionThrown") and not tab.seen("Log.entryAdded")


def test_the_page_is_one_file_with_the_worst_samples_first(tab, tmp_path):
    report = make_report(tmp_path, count=30, gpu=True)
    show(tab, report, tmp_path)
    requests = [event["request"]["url"] for event in tab.seen("Network.requestWillBeSent")]
    assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "report.html").as_uri()]
    assert tab.evaluate("document.body.innerText").split()[0] == "FAIL"
    assert tab.all("#reason") == [report.reason]

    ranked = sorted(report.candidates["int8"].samples, key=lambda sample: sample.metrics["psnr_db"])
    assert tab.all(".card", "dataset.index")[:24] == [str(sample.index) for sample in ranked[:24]]
    assert tab.all(".card img", "naturalWidth") == [32] * (2 * 24 * 3)
    links = {Path(unquote(urlparse(href).path)) for href in tab.all("#samples a", "href")}
    assert links == set(tmp_path.glob("*/*.png"))
    assert tab.all("#drift polyline", "points.length") == [5, 5]
    assert "500 ms 0.50x" in " ".join(tab.all("#timings", "innerText")[0].split())
    assert tab.all("#reproduce pre") == ["trtcmp compare engines/tiny"]


def test_the_slider_wipes_from_reference_to_candidate(tab, tmp_path):
    red, blue = (0.2 * picture() + np.array(colour) for colour in ([0.8, 0, 0], [0, 0, 0.8]))
    candidate = judge(tmp_path, save(tmp_path, "reference", [red]), save(tmp_path, "fp8", [blue]))
    show(tab, report_of({"fp8": candidate}), tmp_path)

    def colours():
        box, screen = tab.box(".wipe"), Image.open(io.BytesIO(tab.screenshot())).convert("RGB")
        pixels = [screen.getpixel((box["x"] + box["width"] * at, box["y"] + 40)) for at in (0.3, 0.7)]
        return ["rgb"[np.argmax(pixel)] for pixel in pixels]

    assert colours() == ["r", "b"]
    tab.click(".wipe", across=0.9)
    assert colours() == ["r", "r"]
    tab.click(".wipe", across=0.1)
    assert colours() == ["b", "b"]
    assert tab.all(".halves span") == ["reference", "fp8"]
    tab.click("#side-by-side")
    assert colours() == ["r", "b"]
    left, right = tab.all(".wipe img", "getBoundingClientRect().toJSON()")
    assert left["right"] <= right["left"] and left["top"] == right["top"]
    small = tab.box(".wipe")["width"]
    tab.click(".zoom")
    assert tab.box(".wipe")["width"] > 2 * small


def test_layers_sort_by_number_with_missing_figures_last(tab, tmp_path):
    candidate = with_diagnosis(make_report(tmp_path).candidates["int8"], ["block.10", "block.9", "attn"])
    show(tab, report_of({"int8": candidate}), tmp_path)

    tab.click("#layers .panel summary")

    def after_click(column):
        tab.click(f".layers th:nth-child({column}) .sort")
        return tab.all(".layers td:first-child")

    assert after_click(1) == ["attn", "block.9", "block.10"]
    assert after_click(3) == ["block.10", "block.9", "attn"]  # 9.0, 16.0, 18.9
    assert after_click(3) == ["attn", "block.9", "block.10"]
    assert after_click(7)[0] == after_click(7)[0] == "block.10"  # only it has a clipped share
    assert tab.all(".layers th[aria-sort] .sort") == ["clipped"]


def test_a_long_list_is_sorted_whole_and_shown_in_parts(tab, tmp_path):
    candidate = make_report(tmp_path, count=1).candidates["fp8"]
    (sample,) = candidate.samples
    samples = [
        sample.with_(index=index, metrics=sample.metrics | {"psnr_db": index / 10}) for index in range(300)
    ]
    show(tab, report_of({"fp8": candidate.with_(samples=tuple(samples))}), tmp_path)
    tab.click(".linked summary")
    assert tab.all(".linked td:first-child") == [str(index) for index in range(24, 224)]
    tab.click(".linked th button")
    tab.click(".linked th button")
    assert tab.all(".linked td:first-child") == [str(index) for index in range(299, 99, -1)]
    tab.click(".more")
    assert tab.all(".linked td:first-child") == [str(index) for index in range(299, 23, -1)]
    assert tab.all(".more", "checkVisibility()") == [False]


def test_a_ruined_sample_comes_first_and_says_why(tab, tmp_path):
    candidate = make_report(tmp_path).candidates["fp8"]
    best, *rest = candidate.samples
    candidate = candidate.with_(samples=(best.with_(ruin="is nearly black"), *rest))
    show(tab, report_of({"fp8": candidate}), tmp_path)
    assert tab.all(".card:first-child .ruin") == ["It is nearly black."]


def test_prompts_and_names_stay_text(tab, tmp_path):
    report = make_report(tmp_path, count=25, prompt=HOSTILE)
    candidate = with_diagnosis(report.candidates["int8"], [HOSTILE])
    broken = candidate.samples[0].with_(failure=HOSTILE, metrics=None, file="javascript:document.title=1")
    candidate = candidate.with_(samples=(broken, *candidate.samples[1:]), slow_causes=(HOSTILE,))
    everywhere = {
        "model": HOSTILE,
        "reason": HOSTILE,
        "commands": (HOSTILE,),
        "sampling": {HOSTILE: [HOSTILE]},
    }
    build = BuildFacts(recipe="default", recipe_changes={"ignored_layers": [HOSTILE]}, parent=HOSTILE)
    passing = report.candidates["fp8"].with_(build=build, estimate_reason=HOSTILE)
    report = with_advice(report_of({HOSTILE: candidate, f"{HOSTILE}2": passing}))
    show(tab, report.with_(**everywhere), tmp_path)
    shown = HOSTILE.replace("\x1b", r"\x1b").replace("\0", r"\x00")
    assert set(tab.all(".prompt, #reason, .words, .card .fault, .layers code")) == {shown}
    assert tab.all("#reproduce pre") == [wording.shell(HOSTILE)]
    assert tab.evaluate("document.title") == f"FAIL: {shown}" and tab.all("#advice h2") == [f"Use {shown}2"]
    assert len(tab.all("script")) == 1 and not tab.all("[onerror], img:not([src^='data:'])")
    assert set(tab.all("a", "protocol")) == {"file:"}


def test_what_was_not_measured_does_not_read_as_passed(tab, tmp_path):
    report = make_report(tmp_path)
    unchecked = report.candidates["fp8"].with_(gates=())
    show(tab, report.with_(candidates={"other": unchecked} | report.candidates), tmp_path)
    assert tab.all("#variants .badge") == ["not measured", "pass", "fail"]
    assert "not the TensorRT plans" in tab.all("header")[0]
    assert "Not measured: latency, memory (no GPU was found)" in tab.all("#findings")[0]
    assert not tab.all("#timings") and "-" not in tab.all("#variants .value")


def test_one_seed_is_shown_in_every_variant_and_the_diagnosis_names_its_sample(tab, tmp_path):
    show(tab, with_advice(make_report(tmp_path)), tmp_path)
    shown = [
        Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))
        for uri in tab.all(".lineup img", "src")
    ]
    worst = [Image.open(tmp_path / name / "0002.png") for name in ("reference", "fp8", "int8")]
    assert np.array_equal(shown, worst)
    assert tab.all("#drift h2 span, #layers h2 span") == ["on sample 1 (seed 1)"] * 2
    assert tab.all(".bars figcaption")[0].startswith("The worst 3 layers")


@pytest.mark.parametrize(("width", "titles"), [(1280, "th"), (390, ".label")])
def test_a_columns_help_opens_on_a_click_and_says_which_way_is_better(tab, tmp_path, width, titles):
    with tab.sized(width):
        show(tab, make_report(tmp_path, gpu=True), tmp_path)
        assert all(tab.all("#variants th:not(:first-child)", "querySelector('.help') !== null"))
        for title, better in (("PSNR dB", "higher"), ("MAE", "lower")):
            tab.click(f"{titles} [aria-label='Explain {title}']")
            assert tab.all(":popover-open h3") == [f"{title} {better} is better"]
            tab.click(":popover-open button")


def test_a_phone_hides_no_figure_without_a_hint_and_no_reason(tab, tmp_path):
    report = with_advice(make_report(tmp_path, count=30, gpu=True))
    with tab.sized(390):
        show(tab, report, tmp_path)
        tab.all("details", "open = true")
        tab.settle()
        assert tab.evaluate("document.documentElement.scrollWidth") == 390
        overflows = tab.all(".scroll", "scrollWidth > e.clientWidth")
        assert any(overflows) and overflows == tab.all(".scroll", "previousElementSibling.checkVisibility()")
        assert not any(tab.all("#variants .scroll", "scrollWidth > e.clientWidth"))
    failed = [gate.detail for gate in report.candidates["int8"].gates if gate.status == "fail"]
    assert len(failed) > 1 and all(detail in tab.all("header", "innerText")[0] for detail in failed)
