"""Judges a comparison's scenarios, each of which gives every candidate a row and a gate."""

from collections.abc import Mapping

from trtcmp._compare.judge import judge_outputs
from trtcmp._compare.outputs import Outputs
from trtcmp._compare.provenance import loras_digest
from trtcmp._compare.request import Comparison
from trtcmp._compare.scenarios import Scenario
from trtcmp._core.metrics.schema import Candidate, Gate, Row
from trtcmp._runtime.config import RunConfig


def with_rows(
    candidate: Candidate,
    variant: RunConfig,
    comparison: Comparison,
    stored: Mapping[str, Outputs],
    size: str | None,
    noise_floor: float,
) -> Candidate:
    """Judge a candidate in each scenario, and add each row's outcome to its gates.

    `size` is the main row's, and `noise_floor` is as in `judge_quality`.
    """

    def judge(scenario: Scenario) -> Row:
        expected, actual = (
            stored[scenario.applied_to(run_config).label].described()
            for run_config in (comparison.variants[0], variant)
        )
        title, limits, scoring = f"{variant.label} {scenario.name}", comparison.limits, comparison.scoring
        quality = judge_outputs(comparison.run, title, expected, actual, limits, scoring, noise_floor)
        row = Row(
            name=scenario.name,
            size="{width}x{height}".format(**scenario.size) if scenario.size else size,
            num_frames=scenario.size.get("num_frames"),
            lora=scenario.adapter,
            lora_digest=loras_digest(scenario.loras),
            **quality._asdict(),
        )
        if baseline := comparison.baseline:
            return row.with_(gates=(*row.gates, baseline.row_gate(variant.label, row)))
        return row

    rows = tuple(map(judge, comparison.scenarios))
    return candidate.with_(rows=rows, gates=(*candidate.gates, *map(row_gate, rows)))


def row_gate(row: Row) -> Gate:
    """Sum up a row's gates as one gate of its candidate, so that whatever reads those covers the row too."""
    if failures := [gate.detail.rstrip(".") for gate in row.gates if gate.status == "fail"]:
        return Gate(name=row.name, status="fail", detail=f"{row.name}, {'; '.join(failures)}")
    psnr = row.metrics["psnr_db"]
    mean = f", with a mean PSNR of {psnr.mean:.2f} dB" if psnr else ""
    return Gate(name=row.name, status="pass", detail=f"{row.name}, every measured gate passed{mean}")
