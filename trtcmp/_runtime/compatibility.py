"""Whether a plan can run on this machine, decided without importing torch or TensorRT."""

from trtcmp._bundle.manifest import Plan
from trtcmp._gpu import CLASSIC, RTX, Gpu

COMPILER_NAMES = {CLASSIC: "TensorRT", RTX: "TensorRT-RTX"}


def _release(version: str) -> list[str]:
    """A plan is tied to all four fields. What follows them (".post1") only marks a repackaged wheel."""
    return version.partition("+")[0].split(".")[:4]


def plan_mismatch(plan: Plan, gpu: Gpu, installed: dict[str, str]) -> str | None:
    """What differs between the machine that `plan` was compiled for and this one, if anything does."""
    name = COMPILER_NAMES[plan.compiler]
    differences = []
    if (version := installed.get(plan.compiler)) is None:
        differences.append(f"it was compiled by {name} {plan.compiler_version}, which is not installed")
    elif _release(version) != _release(plan.compiler_version):
        differences.append(f"it was compiled by {name} {plan.compiler_version}, and {version} is installed")
    if plan.target != gpu.target:
        differences.append(f"it was compiled for {plan.target}, and this {gpu.name} is {gpu.target}")
    return "; ".join(differences) or None
