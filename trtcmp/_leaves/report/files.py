"""The report files of a run: junit.xml, summary.md, the page and the contact sheet."""

import re
from pathlib import Path
from xml.etree import ElementTree as xml

from trtcmp._core.metrics.schema import Gate, Report
from trtcmp._leaves.report import wording
from trtcmp._leaves.report.page import report_html
from trtcmp._leaves.report.pictures import contact_sheet
from trtcmp._leaves.report.wording import all_gates, plain, sides
from trtcmp._util.files import atomic, write_text

_TOP_LAYERS = 5
# Markup, and what a code host turns into mentions, links, emoji and formulas.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~#@$]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]")


def junit_xml(report: Report) -> str:
    suites = {name: list(side.gates) for name, side in sides(report) if side.gates}
    if report.verdict == "fail" and all(gate.status != "fail" for _, gate in all_gates(report)):
        # --require fails a run whose gates were only skipped, and the file must not look green then.
        suites.setdefault("run", []).append(Gate(name="verdict", status="fail", detail=report.reason))
    return _document(suites, {"judged": report.judged, "runtime": report.runtime, "gate": report.gate})


def unfinished_xml(reason: str) -> str:
    """For a run with no verdict, which must not look green."""
    return _document({"run": [Gate(name="verdict", status="fail", detail=reason)]}, {})


def _document(suites: dict[str, list[Gate]], about: dict[str, str]) -> str:
    root = xml.Element("testsuites", _counts([gate for gates in suites.values() for gate in gates]))
    root.set("name", "trtcmp")
    for name, gates in suites.items():
        suite = xml.SubElement(root, "testsuite", _counts(gates), name=plain(name))
        properties = xml.SubElement(suite, "properties")
        for key, value in about.items():
            xml.SubElement(properties, "property", name=key, value=plain(value))
        for gate in gates:
            case = xml.SubElement(suite, "testcase", name=plain(gate.name), classname=f"trtcmp.{plain(name)}")
            if gate.status == "pass":
                xml.SubElement(case, "system-out").text = plain(gate.detail)
            else:
                tag = "failure" if gate.status == "fail" else "skipped"
                xml.SubElement(case, tag, message=plain(gate.detail)).text = plain(gate.detail)
    xml.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{xml.tostring(root, encoding="unicode")}\n'


def _counts(gates: list[Gate]) -> dict[str, str]:
    statuses = [gate.status for gate in gates]
    return {
        "tests": str(len(gates)),
        "failures": str(statuses.count("fail")),
        "errors": "0",
        "skipped": str(statuses.count("not measured")),
    }


def summary_markdown(report: Report) -> str:
    blocks = [
        f"## trtcmp: {report.verdict.upper()}" + (f" for {_text(report.model)}" if report.model else ""),
        _text(report.reason),
        _text(wording.what_was_judged(report)),
        _table(wording.quality_rows(report)),
        *map(_table, filter(None, [wording.cost_rows(report), wording.call_rows(report)])),
    ]
    failed = [
        f"{name} failed: {gate.detail}" for name, gate in wording.all_gates(report) if gate.status == "fail"
    ]
    blocks.append("\n".join(f"- {_text(line)}" for line in [*failed, *wording.remarks(report)]))
    for name, candidate in report.candidates.items():
        if candidate.layers:
            blocks += [
                f"### Layers of {_text(name)}",
                _table(wording.layer_rows(candidate.layers[:_TOP_LAYERS])),
            ]
        blocks += map(_text, wording.layer_findings(candidate))
        if suggestion := wording.suggestion(candidate):
            blocks += ["To keep the worst in 16 bits, build again with:", _code([suggestion])]
    if step := report.next_step:
        blocks += ["### Next", f"{_text(step.purpose)}:", _code([step.command])]
    if report.commands:
        blocks += ["### Reproduce", _code(list(report.commands))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _text(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", wording.plain(text).strip())


def _table(rows: wording.Rows) -> str:
    header, *body = ([cell if cell == wording.MISSING else _text(cell) for cell in row] for row in rows)
    rule = [":--", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))


def _code(commands: list[str]) -> str:
    text = "\n".join(map(wording.lines, commands))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}sh\n{text}\n{fence}"


def write_presentations(report: Report, run: Path) -> None:
    """Write the files that present a report to people and to CI."""
    write_text(run / "junit.xml", junit_xml(report))
    write_text(run / "report.html", report_html(report, run))
    write_text(run / "summary.md", summary_markdown(report))
    with atomic(run / "contact-sheet.png") as partial:
        contact_sheet(report, run).save(partial, compress_level=3)


def mark_unfinished(run: Path) -> None:
    """Replace the two files that CI publishes, where an earlier run left them."""
    reason = (
        "This comparison has no verdict: it was refused, it crashed, or it is still running. See its log. "
        "Any report.json and report.html beside this file are from an earlier run."
    )
    for name, text in (("junit.xml", unfinished_xml(reason)), ("summary.md", f"## trtcmp\n\n{reason}\n")):
        if (run / name).exists():
            write_text(run / name, text)
