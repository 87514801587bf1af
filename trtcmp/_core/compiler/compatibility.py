"""Which of a graph's plans runs on a GPU, decided without importing torch or TensorRT."""

import os
from shlex import quote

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
    built, installed = release(plan.compiler_version), release(version)
    if not plan.version_compatible:
        return installed == built
    return installed >= built and (installed[0] == built[0] or (built[0], installed[0]) in _ACROSS_MAJORS)


def runs_on_target(plan: Plan, target: str) -> bool:
    """Return whether the plan runs on GPUs of a compute capability, such as "sm89"."""
    if plan.oldest_gpu is None:
        return plan.target == target
    capability = int(target.removeprefix("sm"))
    return capability >= plan.oldest_gpu and (plan.compiler != RTX or capability in RTX_CAPABILITIES)


def served_gpus(plan: Plan) -> str:
    """Describe the GPUs that the plan runs on, for a message."""
    if plan.card:
        return f"the {plan.card} ({plan.target})"
    if plan.oldest_gpu is None:
        return plan.target
    return f"sm{plan.oldest_gpu} and later{' RTX targets' if plan.compiler == RTX else ''}"


def plan_mismatch(plan: Plan, gpu: Gpu, installed: dict[str, str]) -> str | None:
    """Describe how this machine differs from the one that `plan` needs, or return None if it can run it."""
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
    """Refuse a plan that holds host code, unless the user has allowed that.

    The consent comes from the environment, since whoever made the plan also made the manifest.
    """
    if plan.version_compatible and os.environ.get(TRUST_PLANS) != "1":
        raise InputError(
            f"{plan.path} is version-compatible, so it holds a runtime that executes on this machine's CPU. "
            f"Set {TRUST_PLANS}=1 if you trust whoever built it."
        )


def preferred(component: Component) -> list[Plan]:
    """Return the component's plans, with the one that was last asked for first."""
    return sorted(component.plans, key=lambda plan: plan.path != component.plan)


def fitting_plan(component: Component) -> Plan | None:
    """Return the preferred plan among those that this machine can run, if there is one."""
    gpu, installed = hardware.find_gpu(), hardware.installed_compilers()
    return next(
        (plan for plan in preferred(component) if gpu and not plan_mismatch(plan, gpu, installed)), None
    )


def lacking_precision(variant: Variant, gpu: Gpu) -> Precision | None:
    """Return a precision that the variant uses and the GPU lacks, if there is one."""
    used = (
        PRECISIONS[component.precision] for component in variant.components.values() if component.precision
    )
    return next(
        (precision for precision in used if int(gpu.target.removeprefix("sm")) < precision.oldest_gpu), None
    )


def plan_for_this_machine(bundle: Bundle, component: Component) -> Plan:
    """Return the plan to load, or raise an error that says why there is none and how to compile one."""
    if runnable := fitting_plan(component):
        require_trust(runnable)
        return runnable
    gpu, installed, plans = hardware.find_gpu(), hardware.installed_compilers(), preferred(component)
    assert gpu is not None
    problem = (
        f"{plans[0].path} cannot run here: {plan_mismatch(plans[0], gpu, installed)}"
        if plans
        else f"{component.onnx} has no plan"
    )
    if not component.has_graph:
        raise InputError(f"{problem}. It was given with no graph, so build with a --plan for this machine.")
    options = f"--target {gpu.target}"
    variants = bundle.manifest.variants
    if len(usable := [name for name in variants if not lacking_precision(variants[name], gpu)]) < len(
        variants
    ):
        options += "".join(f" --variant {name}" for name in usable)  # or the compile would be refused
    if bundle.manifest.packed.slim:
        raise InputError(
            f"{problem}. This bundle is slim: run `trtcmp compile BUNDLE {options}` on the one "
            "that it was packed from, and pack that again. Classic TensorRT must do so on this model of GPU."
        )
    raise InputError(f"{problem}. Run `trtcmp compile {quote(str(bundle.root))} {options}`.")


def plans_for(bundle: Bundle, component: Component, target: str | None) -> list[Plan]:
    """Return the plans that run on `target`, or all if it is None. Having none is an error."""
    capability, card = _named_gpu(bundle, target) if target else (None, None)
    plans = [plan for plan in preferred(component) if not card or plan.card in (None, card)]
    if runnable := [plan for plan in plans if not capability or runs_on_target(plan, capability)]:
        return runnable
    missing, option = (f" for {card or capability}", f" --target {capability}") if capability else ("", "")
    raise InputError(
        f"{component.onnx} has no plan{missing}. "
        f"Run `trtcmp compile {quote(str(bundle.root))}{option}`{' on that GPU' if card else ''}."
    )


def _named_gpu(bundle: Bundle, target: str) -> tuple[str, str | None]:
    """Return (compute capability, card) for `target`, which names either a capability or a plan's card."""
    components = (
        component
        for variant in bundle.manifest.variants.values()
        for component in variant.components.values()
    )
    cards = {
        card_label(plan.card): (plan.target, plan.card)
        for component in components
        for plan in component.plans
        if plan.card
    }
    try:
        return cards.get(card_label(target)) or (f"sm{parse_capability(target)}", None)
    except InputError as error:
        if not cards:
            raise
        raise InputError(f"{error} Or name a card that has plans: {', '.join(cards)}.") from None
