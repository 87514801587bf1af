"""Chooses the compiler and its settings for each variant of a build, and compiles the plans."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from trtcmp._build.kept import completed, keeps
from trtcmp._bundle.manifest import Component, Plan, Variant
from trtcmp._bundle.update import Update
from trtcmp._config.commands import BuildConfig, CompilerOptions
from trtcmp._config.precisions import NVFP4
from trtcmp._core.compiler.plans import timing_cache_for, with_plans
from trtcmp._core.compiler.targets import Toolchain, choose_toolchain, default_target, parse_capability
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError
from trtcmp._util.files import require_writable

_SETTINGS = {"optimization_level", "weight_streaming", "version_compatible", "hardware_compatible"}


def toolchain_for(config: CompilerOptions, precisions: Sequence[str]) -> tuple[Toolchain, Path | None]:
    """Choose the toolchain and the timing cache for a build of these precisions."""
    target = config.target or default_target(precisions)
    toolchain = choose_toolchain(target, config.compiler, config.optimization_level, config.weight_streaming)
    toolchain = toolchain.portable(config.version_compatible, config.hardware_compatible)
    if config.timing_cache:
        require_writable(Path(config.timing_cache).expanduser().parent, "--timing-cache")
    return toolchain, timing_cache_for(toolchain, config.timing_cache)


def kept_toolchain(
    config: BuildConfig, plans: Sequence[Plan], owner: str | None = None
) -> tuple[Toolchain, Path | None]:
    """Choose a toolchain with the settings of one of `plans`, except for the options that the build names.

    That plan is the last of those for the build's target, or else the last of all. `owner` says whose plans
    they are, if the user is to be told what is kept.
    """
    precisions = config.precision or ()
    if not plans:
        return toolchain_for(config, precisions)
    target = config.target and f"sm{parse_capability(config.target)}"
    plan = next((plan for plan in reversed(plans) if plan.target == target), plans[-1])
    stored = plan.model_dump(include=_SETTINGS)
    lacks_nvfp4 = default_target(precisions) and not Toolchain.of(plan).supports(NVFP4.name)
    if plan.target == target or (keeps(config, "target") and not lacks_nvfp4):
        stored |= {"target": plan.target, "compiler": plan.compiler}  # another target may need another
    return toolchain_for(completed(config, stored, owner), precisions)


def variant_toolchain(config: BuildConfig, old: Variant | None, reference: Toolchain) -> Toolchain:
    """Return the toolchain of a variant that is built again. One that had no plan takes the reference's."""
    plans = plans_of(old) if old else []
    return kept_toolchain(config, plans)[0] if plans else reference


def plans_of(variant: Variant) -> list[Plan]:
    """Return the plans of a variant's first graph of its own. The current one comes last."""
    component = next((graph for graph in _own_graphs(variant).values() if graph.has_graph), None)
    return sorted(component.plans, key=lambda plan: plan.path == component.plan) if component else []


def with_other_targets(
    config: BuildConfig, update: Update, name: str, old: Variant, new: Variant, toolchain: Toolchain
) -> Variant:
    """Compile a variant's new graphs for the targets that its old ones had beside that of `toolchain`."""
    lost = []
    for plan in plans_of(old):
        graphs, other = _own_graphs(new), Toolchain.of(plan)
        if toolchain.replaces(plan) or all(any(map(other.replaces, c.plans)) for c in graphs.values()):
            continue
        if keeps(config, "target") and (installed := _installed(plan, graphs)):
            cache = timing_cache_for(installed, None)
            compiled = with_plans(update, {name: new.with_(components=graphs)}, {name: installed}, cache)
            new = new.with_(components=new.components | compiled[name].components)
        else:
            lost.append(plan.card or plan.target)
    if lost:
        warn(f"{name} loses its other plans, for {', '.join(lost)}. `trtcmp compile` makes them again.")
    return new


def _installed(plan: Plan, graphs: Mapping[str, Component]) -> Toolchain | None:
    """Return the toolchain that compiles these graphs as it did `plan`, or None if this machine has none."""
    try:
        toolchain = Toolchain.of(plan).installed()
        for component in graphs.values():
            toolchain.require(filter(None, [component.dtype, component.precision]))
            toolchain.require_ranks(component.ranks)
    except InputError:
        return None
    return toolchain if toolchain.replaces(plan) else None


def _own_graphs(variant: Variant) -> dict[str, Component]:
    return variant.own_components() if variant.parent else variant.components
