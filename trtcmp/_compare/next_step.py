"""Chooses the command to run after a comparison that failed."""

import math

from trtcmp._compare.gates import COST_GATES
from trtcmp._compare.layers import check_diagnosable
from trtcmp._compare.request import Comparison
from trtcmp._config.commands import InspectConfig, TuneConfig
from trtcmp._core.loaders.lora_files import as_argument
from trtcmp._core.metrics import perceptual
from trtcmp._core.metrics.schema import Candidate, NextStep, Report
from trtcmp._runtime.config import RunConfig
from trtcmp._util.errors import InputError

_LEAST_TARGET_DB, _TARGET_GAIN_DB = 30, 3  # for tune, where no gate names a PSNR
_PASSED_TO_TUNE = {"trust_remote_code", "allow_pickle", "runtime", "offload", "sizes", "lora_dir"}


def next_step(comparison: Comparison, report: Report) -> NextStep | None:
    """Return the command for the failure that matters most, or None after a pass.

    A wrong reference matters most, then quality, then speed and memory, and last a variant that was left out.
    """
    if report.verdict == "pass":
        return None
    failed = [
        (variant, gate)
        for variant in comparison.variants[1:]
        for gate in report.candidates[variant.label].gates
        if gate.status == "fail"
    ]
    if any(gate.status == "fail" for gate in report.reference.gates):
        return NextStep(purpose="To check this machine's compiler and runtime", command="trtcmp doctor")
    if any(perceptual.DINOV2_DOWNLOAD in gate.detail for _, gate in failed):
        command = f"{perceptual.DINOV2_DOWNLOAD} && {comparison.command()}"
        return NextStep(purpose="To fetch the perceptual model and judge again", command=command)
    for variant, gate in failed:
        if gate.name not in COST_GATES:
            candidate = report.candidates[variant.label]
            return _rank_layers(comparison, variant, gate.name, report) or _tune(
                comparison, variant, candidate
            )
    if failed:
        return _inspect(failed[0][0], "what the compiler made of")
    if report.unscored:
        command = comparison.command(candidate=[variant.name for variant in comparison.variants[1:]])
        return NextStep(purpose="To judge only the variants that can run here", command=command)
    return NextStep(purpose="To see what this machine can measure", command="trtcmp doctor")


def _rank_layers(comparison: Comparison, variant: RunConfig, gate: str, report: Report) -> NextStep | None:
    """Return the comparison with --layers that explains this failed gate, unless that would not help."""
    scenario = next((scenario for scenario in comparison.scenarios if scenario.name == gate), None)
    if variant.variant.skipping or (comparison.config.layers and not scenario):
        return None
    try:
        check_diagnosable(comparison.variants)
    except InputError:
        return None
    flags: dict[str, object] = {"layers": True, "workers": None, "ray_address": None}
    if scenario is None:
        purpose = "To find the layers at fault, on the samples already made"
        return NextStep(purpose=purpose, command=comparison.command(**flags))
    # Only the main row is diagnosed, so the row that failed becomes the main one of another run.
    loras = [as_argument(lora) for lora in scenario.applied_to(variant).loras]
    flags |= {**scenario.size, "lora": loras or None, "out": f"{str(report.folder).rstrip('.')}-layers"}
    flags |= dict.fromkeys(("sizes", "lora_dir", "baseline", "tolerance"))
    flags["require"] = [item for item in comparison.require if item != "baseline"] or None
    return NextStep(purpose=f"To find the layers at fault {gate}", command=comparison.command(**flags))


def _tune(comparison: Comparison, run_config: RunConfig, candidate: Candidate) -> NextStep:
    """Return the tuning that would raise a variant's quality, or `inspect` if it cannot be tuned."""
    variant, psnr = run_config.variant, candidate.metrics.get("psnr_db")
    tunable = variant.skipping or (variant.recipe and variant.calibration)
    if not tunable or variant.ranks > 1 or run_config.bundle.manifest.packed.slim:
        return _inspect(run_config, "what is quantized in")
    better_db = min(math.ceil(psnr.mean) + _TARGET_GAIN_DB, 99) if psnr else 0
    flags = comparison.config.model_dump(include=_PASSED_TO_TUNE)
    flags |= {"model": run_config.model, "variant": run_config.name}
    flags["min_psnr"] = max(better_db, comparison.limits.min_psnr or _LEAST_TARGET_DB)
    purpose = f"To keep the worst layers of {run_config.name} in 16 bits"
    if variant.skipping:
        flags |= {**comparison.config.sampling, "variant": variant.parent, "skip_steps": True}
        flags["latents"] = None
        purpose = f"To skip fewer steps than {run_config.name} does"
    return NextStep(purpose=purpose, command=TuneConfig.command_line(run_config.bundle.root, values=flags))


def _inspect(variant: RunConfig, what: str) -> NextStep:
    command = InspectConfig.command_line(variant.bundle.root, values={"variant": variant.name})
    return NextStep(purpose=f"To see {what} {variant.name}", command=command)
