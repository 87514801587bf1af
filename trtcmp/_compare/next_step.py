"""The command to run after a comparison that failed."""

import math

from trtcmp._compare.layers import check_diagnosable
from trtcmp._compare.request import Comparison
from trtcmp._config.commands import InspectConfig, TuneConfig
from trtcmp._core.metrics import perceptual
from trtcmp._core.metrics.schema import Candidate, NextStep, Report
from trtcmp._runtime.config import RunConfig
from trtcmp._util.errors import InputError

_COST_GATES = {"latency", "memory", "baseline_speedup", "baseline_memory"}
_LEAST_TARGET_DB, _TARGET_GAIN_DB = 30, 3  # for tune, where no gate names a PSNR


def next_step(comparison: Comparison, report: Report) -> NextStep | None:
    """For the failure that matters most: a wrong reference, quality, cost, and last what was left out."""
    if report.verdict == "pass":
        return None
    failed = [
        (side, gate)
        for side in comparison.sides[1:]
        for gate in report.candidates[side.label].gates
        if gate.status == "fail"
    ]
    if any(gate.status == "fail" for gate in report.reference.gates):
        return NextStep(purpose="To check this machine's compiler and runtime", command="trtcmp doctor")
    if any(perceptual.DINOV2_DOWNLOAD in gate.detail for _, gate in failed):
        command = f"{perceptual.DINOV2_DOWNLOAD} && {comparison.command()}"
        return NextStep(purpose="To fetch the perceptual model and judge again", command=command)
    for side, gate in failed:
        if gate.name not in _COST_GATES:
            return _for_quality(comparison, side, report.candidates[side.label])
    if failed:
        return _inspect(failed[0][0], "what the compiler made of")
    if report.unscored:
        command = comparison.command(candidate=[side.name for side in comparison.sides[1:]])
        return NextStep(purpose="To judge only the variants that can run here", command=command)
    return NextStep(purpose="To see what this machine can measure", command="trtcmp doctor")


def _for_quality(comparison: Comparison, side: RunConfig, candidate: Candidate) -> NextStep:
    variant, psnr = side.variant, candidate.metrics.get("psnr_db")
    if not (comparison.config.layers or variant.skipping) and _layers_can_be_ranked(comparison):
        command = comparison.command(layers=True, workers=None, ray_address=None)
        return NextStep(purpose="To find the layers at fault, on the samples already made", command=command)
    tunable = variant.skipping or (variant.recipe and variant.calibration)
    if not tunable or variant.ranks > 1 or side.bundle.manifest.packed.slim:
        return _inspect(side, "what is quantized in")
    better_db = min(math.ceil(psnr.mean) + _TARGET_GAIN_DB, 99) if psnr else 0
    flags = comparison.config.model_dump(include={"trust_remote_code", "allow_pickle", "runtime", "offload"})
    flags |= {"model": side.model, "variant": side.name}
    flags["min_psnr"] = max(better_db, comparison.limits.min_psnr or _LEAST_TARGET_DB)
    purpose = f"To keep the worst layers of {side.name} in 16 bits"
    if variant.skipping:
        flags |= {**comparison.config.sampling, "variant": variant.parent, "skip_steps": True}
        flags["latents"] = None
        purpose = f"To skip fewer steps than {side.name} does"
    return NextStep(purpose=purpose, command=TuneConfig.command_line(side.bundle.root, values=flags))


def _layers_can_be_ranked(comparison: Comparison) -> bool:
    try:
        check_diagnosable(comparison.sides)
    except InputError:
        return False
    return True


def _inspect(side: RunConfig, what: str) -> NextStep:
    command = InspectConfig.command_line(side.bundle.root, values={"variant": side.name})
    return NextStep(purpose=f"To see {what} {side.name}", command=command)
