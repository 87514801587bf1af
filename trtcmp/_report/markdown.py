"""summary.md, for a pull request."""

import re

from trtcmp._judge.schema import Report
from trtcmp._report import wording

_TOP_LAYERS = 5
# Markup, and what a code host turns into mentions, links, emoji and formulas.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~#@$]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]")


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
