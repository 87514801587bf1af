import json
import math
import shlex
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

from harness.reports import (
    HOSTILE,
    judge,
    make_report,
    on_gpu,
    picture,
    report_of,
    save,
    with_advice,
    with_diagnosis,
)
from trtcmp._compare.run_folder import REPORT_FILES, read_report, write_reports
from trtcmp._core.inputs.media import read_image
from trtcmp._core.metrics.schema import Gate, Likeness, NextStep
from trtcmp._core.metrics.stats import summarize
from trtcmp._leaves.report import files, pictures, wording
from trtcmp._leaves.report.charts import BOTTOM, LEFT, RIGHT, TOP, line_chart
from trtcmp._leaves.report.terminal import print_summary
from trtcmp._util.errors import InputError


def test_a_shown_command_gives_a_shell_the_same_words():
    words = ["a\tcat", "two\nlines", "it's \x1b[2J\r \u202e 猫 100%", "$(false) `false`"]
    shown = wording.shell(shlex.join(["printf", "%s|", *words]))
    assert not {"\x1b", "\r", "\u202e"} & set(shown)
    assert subprocess.check_output(["sh", "-c", shown]).decode() == "|".join(words) + "|"


def hostile_report(run):
    report = make_report(run, prompt=HOSTILE)
    candidate = with_diagnosis(report.candidates["int8"], [HOSTILE, "```", "_a_ *b* @c #1"])
    candidate = candidate.with_(gates=(candidate.gates[1].with_(detail=HOSTILE),))
    candidates = {HOSTILE: candidate, "*fp8*": report.candidates["fp8"]}
    return with_advice(report_of(candidates, model=HOSTILE, notes=(HOSTILE,), commands=("a '\n```\n<b>'",)))


def summary(report, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    print_summary(report)
    text = capsys.readouterr().out
    return text.splitlines(), " ".join(text.split())


def test_every_file_is_written_and_the_report_reads_back(tmp_path):
    report = with_advice(make_report(tmp_path, prompt=HOSTILE, gpu=True))
    write_reports(report, tmp_path)
    assert {path.name for path in tmp_path.iterdir() if path.is_file()} == set(REPORT_FILES)
    assert read_report(tmp_path) == read_report(tmp_path / "report.json") == report


def test_json_is_strict_and_survives_a_later_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "junit_xml", lambda report: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_reports(make_report(tmp_path, sampling={"eta": math.nan}), tmp_path)
    data = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert data["candidates"]["fp8"]["samples"][0]["file"] == "fp8/0000.png"


def test_a_format_1_report_still_opens(tmp_path):
    report = read_report(Path(__file__).with_name("format-1.json"))
    assert (report.verdict, report.candidates["int8"].layers[0].name) == ("fail", "mid.conv")
    write_reports(report, tmp_path)  # with none of its images
    assert "nothing from int8" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "holds no report.json"),
        (b'{"format_version": 1, "verd', "damaged"),
        (b"\xff\xfe\xff", "damaged"),
        (b"[" * 100_000, "damaged"),
        (b"[]", "damaged"),
        (b'{"format_version": 1}', "damaged: verdict is missing"),
        (b'{"format_version": 2, "new": 1}', "newer format 2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_report_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "report.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_report(tmp_path)


def test_junit_has_a_case_per_gate_and_skips_what_was_not_measured(tmp_path):
    report = make_report(tmp_path)
    root = ElementTree.fromstring(files.junit_xml(report))
    cases = {(case.get("classname"), case.get("name")): case[0].tag for case in root.iter("testcase")}
    assert [root.get(key) for key in ("tests", "failures", "skipped")] == ["17", "5", "4"] and len(
        cases
    ) == 17
    assert (cases["trtcmp.fp8", "latency"], cases["trtcmp.int8", "mae"]) == ("skipped", "failure")

    required = report_of({"fp8": report.candidates["fp8"]}, require=("latency",))
    (failure,) = ElementTree.fromstring(files.junit_xml(required)).iter("failure")
    assert "Required but not measured: fp8 latency" in failure.text


def test_names_stay_text_in_xml_markdown_and_the_terminal(tmp_path, capsys, monkeypatch):
    report, shown = hostile_report(tmp_path), HOSTILE.replace("\x1b", r"\x1b").replace("\0", r"\x00")
    assert next(ElementTree.fromstring(files.junit_xml(report)).iter("failure")).get("message") == shown

    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(files.summary_markdown(report))
    inline = [child for token in tokens for child in token.children or ()]
    markup = [child.type for child in inline if child.type != "text"]  # only the recommendation is bold
    assert markup == ["strong_open", "strong_close"] and "html_block" not in {token.type for token in tokens}
    assert {shown, "```", "_a_ *b* @c #1", "Use *fp8*."} <= {child.content for child in inline}
    assert tokens[-1].content == "a '\n```\n<b>'\n"

    _, text = summary(report, capsys, monkeypatch)
    assert shown in text and "\x1b" not in text


def test_the_summary_says_what_was_judged_and_what_was_not(tmp_path, capsys, monkeypatch):
    report = make_report(tmp_path)
    timed_on_a_cpu = report.candidates["fp8"].with_(performance=on_gpu([1234], gpu=None))
    _, text = summary(
        report.with_(candidates=report.candidates | {"fp8": timed_on_a_cpu}), capsys, monkeypatch
    )
    assert "ONNX graphs with onnxruntime on the CPU, not the TensorRT plans" in text
    assert "Not measured: latency, memory (no GPU was found)" in text and "1234" not in text
    for part in (
        "512.0 KiB 0.50x",
        "Compared 3 layers, on 3 denoiser calls of sample 1 (seed 1).",
        "First fault: NaN in up.conv",
        "--ignored-layers mid.conv",
    ):
        assert part in text


def test_no_column_is_empty_and_a_perceptual_one_has_its_scale(tmp_path, capsys, monkeypatch):
    report = make_report(tmp_path)
    lines, text = summary(report, capsys, monkeypatch)
    assert ["variant", "plan", "size"] in map(str.split, lines) and "LPIPS" not in text

    fp8 = report.candidates["fp8"]
    fp8 = fp8.with_(metrics=fp8.metrics | {"lpips": summarize("lpips", {0: 0.1, 1: 0.15})})
    _, text = summary(report_of({"fp8": fp8}), capsys, monkeypatch)
    assert "fp8 0.125 LPIPS: 0 is identical" in text and "DINOv2" not in text

    likeness = Likeness(frame=0, layout=0.3, settled=False, dinov2=0.2, relative=0.25)
    gate = Gate(name="same_picture", status="pass", value=0.25, detail="the same")
    fp8 = fp8.with_(samples=(fp8.samples[0].with_(likeness=likeness),), gates=(gate,))
    _, text = summary(report_of({"fp8": fp8}), capsys, monkeypatch)
    assert "fp8 0.125 25.0%" in text and "100% is an unrelated sample" in text


def test_a_failed_run_ends_with_its_report_and_an_unbroken_command(tmp_path, capsys, monkeypatch):
    words = ["trtcmp", "compare", "my engines", "--prompt", "it's $(ls) [red]\n" + "long " * 30, "--layers"]
    step = NextStep(purpose="To look", command=shlex.join(words))
    report = make_report(tmp_path, folder="runs/" + "x" * 90, next_step=step)
    lines, text = summary(report, capsys, monkeypatch)
    assert lines[-4:-2] == [f"Report: runs/{'x' * 90}/report.html", "To look:"]
    assert shlex.split("\n".join(lines[-2:])) == words
    assert "fp8: no ruined sample in 3: under 64% at 95% confidence" in text


def test_the_summary_fits_80_columns_without_cutting_a_figure(tmp_path, capsys, monkeypatch):
    report = make_report(tmp_path, gpu=True)
    long = "down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_out.0" * 2
    candidate = with_diagnosis(report.candidates["fp8"], ["a", long]).with_(slow_causes=("too many casts",))
    lines, text = summary(
        report.with_(candidates={"fp8-smoothquant-with-attention": candidate}), capsys, monkeypatch
    )
    assert max(map(len, lines)) <= 80 and "…" not in text
    assert "500 ms 0.50x 3.00 GiB 0.50x 6.00 GiB 0.50x 1.50 GiB 0.50x" in text
    for part in ("TensorRT plans on Made-up GPU", "speed-up 2.00x", "too many casts"):
        assert part in text


def test_the_contact_sheet_shows_a_videos_worst_frame(tmp_path):
    clip = np.stack([picture(seed) for seed in range(3)])
    damaged = clip.copy()
    damaged[2, :16] = 1 - clip[2, :16].round()
    candidate = judge(tmp_path, save(tmp_path, "reference", [clip]), save(tmp_path, "fp8", [damaged]))
    write_reports(report_of({"fp8": candidate}), tmp_path)
    sheet = read_image(tmp_path / "contact-sheet.png")
    assert np.array_equal(sheet[30:222:6, 8:200:6], read_image(tmp_path / "reference/0000/0002.png"))
    assert (tuple(sheet[60, 500]), tuple(sheet[200, 500])) == (pictures.HEAT_COLOURS[-1], (0, 0, 0))
    assert 'href="./fp8/0000.mp4"' in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("values", [[0], [100, 100], [1e-12, 3e-12], [0.1, None, 7e30], [-3, 4]])
@pytest.mark.parametrize("from_zero", [False, True])
def test_every_point_of_a_chart_is_inside_it(values, from_zero):
    (points,) = line_chart("", "", {"a": list(enumerate(values))}, from_zero=from_zero).lines.values()
    assert len(points) == len(values) - values.count(None)
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in points)
