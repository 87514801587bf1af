"""Which of a graph's plans runs on a GPU, decided without importing torch or TensorRT."""

import os

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import Component, Plan, Variant
from trtcmp._config.precisions import PRECISIONS, Precision
from trtcmp._core.compiler.targets import parse_capability, release
from trtcmp._util import hardware
from trtcmp._util.errors import InputError
from trtcmp._util.hardware import CLASSIC, RTX, RTX_CAPABILITIES, Gpu, card_label

COMPILER_NAMES = {CLASSIC: "TensorRT", RTX: "TensorRT-RTX"}
TRUST_PLANS = "TRTCMP_TRUST_PLANS"

_ACROSS_MAJORS = {(10, 11)}  # (builder, runtime): NVIDIA's support matrix allows no other pair from 10 on


def _runs_on_version(plan: Plan, version: str) -> bool:
    built, found = release(plan.compiler_version), release(version)
    if not plan.version_compatible:
        return found == built
    return found >= built and (found[0] == built[0] or (built[0], found[0]) in _ACROSS_MAJORS)


def runs_on_target(plan: Plan, target: str) -> bool:
    if plan.oldest_gpu is None:
        return plan.target == target
    capability = int(target.removeprefix("sm"))
    return capability >= plan.oldest_gpu and (plan.compiler != RTX or capability in RTX_CAPABILITIES)


def served_gpus(plan: Plan) -> str:
    if plan.card:
        return f"the {plan.card} ({plan.target})"
    if plan.oldest_gpu is None:
        return plan.target
    return f"sm{plan.oldest_gpu} and later{' RTX targets' if plan.compiler == RTX else ''}"


def plan_mismatch(plan: Plan, gpu: Gpu, installed: dict[str, str]) -> str | None:
    """What differs between the machine that `plan` was compiled for and this one, if anything does."""
    compiled = f"it was compiled by {COMPILER_NAMES[plan.compiler]} {plan.compiler_version}"
    differences = []
    if (version := installed.get(plan.compiler)) is None:
        differences.append(f"{compiled}, which is not installed")
    elif not _runs_on_version(plan, version):
        reach = ", which its version compatibility does not reach" if plan.version_compatible else ""
        differences.append(f"{compiled}, and {version} is installed{reach}")
    system, architecture = hardware.host_platform()
    if plan.architecture not in (None, architecture):
        differences.append(f"it was compiled on {plan.architecture}, and this CPU is {architecture}")
    if plan.compiler == CLASSIC and plan.system not in (None, system):  # TensorRT-RTX's run on either
        differences.append(f"it was compiled on {plan.system}, and this is {system}")
    if not runs_on_target(plan, gpu.target):
        differences.append(f"it was compiled for {served_gpus(plan)}, and this {gpu.name} is {gpu.target}")
    elif plan.card not in (None, gpu.name):
        differences.append(f"it was compiled for the {plan.card} alone, and this is the {gpu.name}")
    return "; ".join(differences) or None


def require_trust(plan: Plan) -> None:
    """The consent comes from the environment, since whoever made the plan also made the manifest."""
    if plan.version_compatible and os.environ.get(TRUST_PLANS) != "1":
        raise InputError(
            f"{plan.path} is version-compatible, so it holds a runtime that executes on this machine's CPU. "
            f"Set {TRUST_PLANS}=1 if you trust whoever built it."
        )


def preferred(component: Component) -> list[Plan]:
    """The plan that was asked for last comes first."""
    return sorted(component.plans, key=lambda plan: plan.path != component.plan)


def fitting_plan(component: Component) -> Plan | None:
    gpu, installed = hardware.find_gpu(), hardware.installed_compilers()
    return next((p for p in preferred(component) if gpu and not plan_mismatch(p, gpu, installed)), None)


def lacking_precision(variant: Variant, gpu: Gpu) -> Precision | None:
    used = (PRECISIONS[c.precision] for c in variant.components.values() if c.precision)
    return next((each for each in used if int(gpu.target.removeprefix("sm")) < each.oldest_gpu), None)


def plan_for_this_machine(bundle: Bundle, component: Component) -> Plan:
    """The one that is to be loaded. An error says why there is none."""
    if fitting := fitting_plan(component):
        require_trust(fitting)
        return fitting
    gpu, installed, plans = hardware.find_gpu(), hardware.installed_compilers(), preferred(component)
    assert gpu is not None
    problem = (
        f"{plans[0].path} cannot run here: {plan_mismatch(plans[0], gpu, installed)}"
        if plans
        else f"{component.onnx} has no plan"
    )
    options = f"--target {gpu.target}"
    variants = bundle.manifest.variants
    if len(usable := [n for n in variants if not lacking_precision(variants[n], gpu)]) < len(variants):
        options += "".join(f" --variant {name}" for name in usable)  # or the compile would be refused
    if bundle.manifest.packed.slim:
        raise InputError(
            f"{problem}. This bundle is slim: run `trtcmp compile BUNDLE {options}` on the one "
            "that it was packed from, and pack that again. Classic TensorRT must do so on this model of GPU."
        )
    raise InputError(f"{problem}. Run `trtcmp compile {bundle.root} {options}`.")


def plans_for(bundle: Bundle, component: Component, target: str | None) -> list[Plan]:
    """The plans that run on `target`, or all."""
    wanted, card = _named_gpu(bundle, target) if target else (None, None)
    plans = [plan for plan in preferred(component) if not card or plan.card in (None, card)]
    if fitting := [plan for plan in plans if not wanted or runs_on_target(plan, wanted)]:
        return fitting
    missing, option = (f" for {card or wanted}", f" --target {wanted}") if wanted else ("", "")
    raise InputError(
        f"{component.onnx} has no plan{missing}. "
        f"Run `trtcmp compile {bundle.root}{option}`{' on that GPU' if card else ''}."
    )


def _named_gpu(bundle: Bundle, target: str) -> tuple[str, str | None]:
    """`target` is a compute capability, or a card that the bundle has plans for."""
    components = (c for variant in bundle.manifest.variants.values() for c in variant.components.values())
    cards = {card_label(p.card): (p.target, p.card) for c in components for p in c.plans if p.card}
    try:
        return cards.get(card_label(target)) or (f"sm{parse_capability(target)}", None)
    except InputError as error:
        if not cards:
            raise
        raise InputError(f"{error} Or name a card that has plans: {', '.join(cards)}.") from None
