"""Runs and judges a comparison's scenarios, each of which gives every candidate a row and a gate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from trtcmp._compare.judge import judge_outputs
from trtcmp._compare.outputs import Outputs, refused_batch
from trtcmp._compare.provenance import loras_digest
from trtcmp._compare.request import Comparison
from trtcmp._compare.scenarios import Scenario, describe_size
from trtcmp._compare.scoring import check_scoring
from trtcmp._config.sampling import Sample
from trtcmp._core.inputs.media import read_frames
from trtcmp._core.metrics.schema import Candidate, Gate, Output, Row
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.host_pipeline import Pipelines, check_requests
from trtcmp._runtime.runner import open_runner
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError


def checked_scenarios(comparison: Comparison, pipelines: Pipelines, sample: Sample) -> Comparison:
    """Refuse a size or an adapter that the model cannot take, before any sample is made.

    An end of the shape ranges that this run's options rule out, as --latents does, is left out with a note.
    """
    reference, kept, notes = comparison.variants[0], [], []
    for scenario in comparison.scenarios:
        try:
            if not scenario.adapter:
                resized = scenario.applied_to(reference)
                check_scoring(comparison.scoring, resized.sampling)
                check_requests(pipelines.of(reference), resized, sample)
            kept.append(scenario)
        except InputError as error:
            if not scenario.range_end:
                raise InputError(f"--sizes has {describe_size(scenario.size)}: {error}") from None
            notes.append(f"Nothing was judged {scenario.name}, which the engines serve too: {error}")
            warn(notes[-1])
    if adapters := {scenario.adapter: scenario.loras for scenario in kept if scenario.adapter}:
        with open_runner(reference, pipelines.of(reference)) as runner:
            assert runner.adapters is not None
            for loras in adapters.values():
                runner.adapters.merge(runner.adapters.read((*reference.loras, *loras)))
    return replace(comparison, scenarios=kept, notes=(*comparison.notes, *notes))


def main_size(comparison: Comparison, outputs: Sequence[Output]) -> str | None:
    """Return the main row's size as WxH. Where the pipeline chose it, it is read from a sample."""
    width, height = comparison.sampling.width, comparison.sampling.height
    if not (width and height):
        if not (file := next((output.file for output in outputs if output.file), None)):
            return None
        _, height, width, _ = read_frames(comparison.run / file).shape
    return f"{width}x{height}"


def sample_scenarios(comparison: Comparison, pipelines: Pipelines, stored: Mapping[str, Outputs]) -> None:
    """Make the samples that the scenarios lack. A variant that refuses an adapter fails those samples."""
    for variant in comparison.variants:
        for scenario in comparison.scenarios:
            run_config = scenario.applied_to(variant)
            if not (due := (outputs := stored[run_config.label]).due()):
                continue
            try:
                with open_runner(run_config, pipelines.of(variant), due) as runner:
                    outputs.complete(runner)
            except InputError as error:
                if not scenario.adapter:
                    raise
                for batch in outputs.missing():
                    outputs.add(batch, refused_batch(batch, error))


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
