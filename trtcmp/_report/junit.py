"""junit.xml: a suite per variant and a case per gate. What was not measured is skipped."""

from xml.etree import ElementTree as xml

from trtcmp._judge.schema import Gate, Report
from trtcmp._report.wording import all_gates, plain, sides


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
