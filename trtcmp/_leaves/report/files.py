"""Writes the files that present a report: junit.xml, summary.md, report.html and the contact sheet."""

import re
from pathlib import Path
from xml.etree import ElementTree as xml

from trtcmp._core.metrics.schema import Gate, Report
from trtcmp._leaves.report import tables, wording
from trtcmp._leaves.report.page import report_html
from trtcmp._leaves.report.pictures import contact_sheet
from trtcmp._leaves.report.wording import all_gates, plain
from trtcmp._util.files import atomic, write_text

_TOP_LAYERS = 5
# Markup, and what a code host turns into mentions, links, emoji and formulas.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~#@$]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]")


def junit_xml(report: Report) -> str:
    """Return junit.xml, with a suite for each variant and a case for each gate."""
    suites = {name: list(variant.gates) for name, variant in report.variants if variant.gates}
    if report.verdict == "fail" and all(gate.status != "fail" for _, gate in all_gates(report)):
        # --require fails a run whose gates were only skipped, and the file must not look green then.
        suites.setdefault("run", []).append(Gate(name="verdict", status="fail", detail=report.reason))
    return _document(suites, {"judged": report.judged, "runtime": report.runtime, "gate": report.gate})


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
    """Return summary.md, which is meant for a pull request or a CI job's page."""
    blocks = [
        f"## trtcmp: {report.verdict.upper()}" + (f" for {_text(report.model)}" if report.model else ""),
        _text(report.reason),
        _bullets(wording.further_failures(report)),
    ]
    if recommendation := report.recommendation:
        blocks.append(f"**{_text(wording.advice(recommendation))}.** {_text(recommendation.reason)}")
    blocks.append(_text(f"{wording.what_was_judged(report)} {wording.when_made(report)}"))
    for rows, notes in tables.summary_tables(report):
        blocks += [_table(rows), *map(_text, notes)]
    blocks.append(_bullets(wording.remarks(report)))
    for name, candidate in report.candidates.items():
        if candidate.layers:
            blocks += [
                f"### Worst layers of {_text(name)}",
                _table(tables.layer_rows(candidate.layers[:_TOP_LAYERS])),
            ]
        blocks += map(_text, wording.layer_findings(candidate))
        for sentence, command in wording.layer_advice(candidate):
            blocks += [_text(sentence), *([_code([command])] if command else [])]
    if step := report.next_step:
        blocks += ["### Next", f"{_text(step.purpose)}:", _code([step.command])]
    if report.commands:
        blocks += ["### Reproduce", _code(list(report.commands))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _text(text: str) -> str:
    """Escape text so that Markdown shows it as it is."""
    return _SPECIAL.sub(r"\\\g<0>", plain(text).strip())


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _table(rows: tables.Rows) -> str:
    if not rows:
        return ""
    header, *body = ([cell if cell == wording.MISSING else _text(cell) for cell in row] for row in rows)
    rule = [":--", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))


def _code(commands: list[str]) -> str:
    """Fence commands with more backticks than any of them holds."""
    text = "\n".join(map(wording.shell, commands))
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
    """Replace the two files that CI publishes, if an earlier run left them, so that neither looks green."""
    reason = (
        "This comparison has no verdict: it was refused, it crashed, or it is still running. See its log. "
        "Any report.json and report.html beside this file are from an earlier run."
    )
    failing_xml = _document({"run": [Gate(name="verdict", status="fail", detail=reason)]}, {})
    for name, text in (("junit.xml", failing_xml), ("summary.md", f"## trtcmp\n\n{reason}\n")):
        if (run / name).exists():
            write_text(run / name, text)
