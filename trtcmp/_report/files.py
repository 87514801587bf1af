"""The report files of a run."""

from pathlib import Path

from trtcmp._core.errors import InputError
from trtcmp._core.files import atomic, write_text
from trtcmp._core.records import read_stored
from trtcmp._judge.schema import FORMAT_VERSION, Report
from trtcmp._report.junit import junit_xml, unfinished_xml
from trtcmp._report.markdown import summary_markdown
from trtcmp._report.page import report_html
from trtcmp._report.pictures import contact_sheet

REPORT = "report.json"
REPORT_FILES = (REPORT, "junit.xml", "report.html", "summary.md", "contact-sheet.png")
MAX_REPORT_BYTES = 2**30


def write_reports(report: Report, run: Path) -> None:
    """report.json comes first: the rest is drawn from it, and a fault there must not lose it."""
    write_text(run / REPORT, report.model_dump_json(indent=1) + "\n")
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


def read_report(run: Path | str) -> Report:
    """From a run's folder, or from its report.json."""
    run = Path(run).expanduser()
    path = run if run.is_file() else run / REPORT
    if not path.is_file():
        raise InputError(f"{run} holds no report.json. Give the --out folder of a finished `trtcmp compare`.")
    return read_stored(Report, path, FORMAT_VERSION, MAX_REPORT_BYTES)
