"""Giving a bundle's graphs their plans: the last stage of `build`, and all of `compile`."""

import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from trtcmp._bundle.bundle import Bundle, open_bundle
from trtcmp._bundle.manifest import REFERENCE, Component, Plan, Variant
from trtcmp._bundle.signature import Signature
from trtcmp._bundle.update import Update, updating
from trtcmp._core.compiler.kernels import Listing, fallbacks
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._util import hardware
from trtcmp._util.console import announced, expecting, say, warn
from trtcmp._util.errors import InputError, some
from trtcmp._util.files import cache_dir, write_text
from trtcmp._util.hardware import RTX, card_label
from trtcmp._util.store import GIB, Stage
from trtcmp._util.worker import Worker, in_worker

if TYPE_CHECKING:
    from trtcmp._core.compiler import compiler
else:
    compiler = in_worker(import_module, "trtcmp._core.compiler.compiler")

_PLAN, _LISTING = "plan", "kernels.json"

# From a graph's key and a toolchain to a plan. The result lists quantized layers that run in 16 bits.
COMPILE: Stage[tuple[str, Toolchain], list[str]] = Stage("compile", list[str], max_bytes=math.inf)
_COMPILE_S, _COMPILE_S_PER_GIB = (
    5,
    30,
)  # TensorRT-RTX on one core. Its progress monitor is silent for most of that.


def compile_in_worker(
    title: str, onnx: Path, plan: Path, signature: Signature, toolchain: Toolchain, timing_cache: Path | None
) -> Listing | None:
    """Compile one graph in a new process, which gives back the compiler's memory and survives its crash."""
    with Worker() as worker:
        return worker.call(title, compiler.compile_plan, onnx, plan, signature, toolchain, timing_cache)


def timing_cache_for(toolchain: Toolchain, requested: str | Path | None) -> Path | None:
    """Return the timing cache to use: the requested file, trtcmp's own, or None for TensorRT-RTX.

    Timings are those of the GPU present, even for a hardware-compatible plan, so a file that was timed on
    another model of GPU is refused.
    """
    if toolchain.compiler == RTX:
        if requested:
            raise InputError(
                "--timing-cache would have no effect: TensorRT-RTX times no kernels. Leave it out."
            )
        return None
    gpu = hardware.find_gpu()
    assert gpu is not None
    if not requested:
        return cache_dir("timing") / f"{card_label(gpu.name)}-{toolchain.compiler_version}.cache"
    # Polygraphy merges the file into the one that it saves, whichever GPU its timings came from.
    path = Path(requested).expanduser()
    note = path.parent / f"{path.name}.gpu"
    if path.exists() and note.exists() and (timed_on := note.read_text().strip()) != gpu.name:
        raise InputError(
            f"--timing-cache {path} was timed on the {timed_on}, and this is the {gpu.name}. "
            "Give each GPU model a file of its own, or leave the option out."
        )
    write_text(note, gpu.name)
    return path


def compile_bundle(
    folder: str | Path, toolchain: Toolchain, timing_cache: Path | None, names: Sequence[str], force: bool
) -> Bundle:
    """Compile plans for the named variants, or for all. This needs nothing but the bundle."""
    with updating(open_bundle(folder).root, force) as update:
        bundle = update.previous
        assert bundle is not None
        variants = bundle.manifest.variants
        selected = {REFERENCE, *(bundle.variant(name)[0] for name in names or variants)}
        for name in sorted(selected):
            for component in variants[name].graphs:
                if not component.has_graph:
                    say(f"Leaving {component.plan} as it is, since it was given with no graph")
                    continue
                if component.precision and not toolchain.supports(component.precision):
                    raise InputError(
                        f"{toolchain.target} has no {component.precision.upper()}, which {name} needs. "
                        "Name the other variants with --variant, or choose another --target."
                    )
                toolchain.require([component.dtype])
                toolchain.require_ranks(component.ranks)
                bundle.file(component.onnx)
                bundle.file(component.data)
        compiled = with_plans(update, variants, dict.fromkeys(selected, toolchain), timing_cache)
        return update.commit(bundle.manifest.with_(variants=compiled))


def with_plans(
    update: Update,
    variants: Mapping[str, Variant],
    toolchains: Mapping[str, Toolchain],
    timing_cache: Path | None,
) -> dict[str, Variant]:
    """Return `variants`, with plans for those that `toolchains` names.

    A graph that several variants share is compiled once, with the toolchain of the first.
    """
    compiled: dict[str, Component] = {}
    for name in filter(toolchains.get, variants):
        for component in variants[name].graphs:
            if component.has_graph and component.onnx not in compiled:
                compiled[component.onnx] = _with_plan(update, component, toolchains[name], timing_cache)
    return {
        name: variant.map_graphs(lambda graph: compiled.get(graph.onnx, graph))
        for name, variant in variants.items()
    }


def _with_plan(
    update: Update, component: Component, toolchain: Toolchain, timing_cache: Path | None
) -> Component:
    """Return the component with a plan from this toolchain, which is reused if it is up to date.

    Plans for other targets and cards are kept. The first is named NAME.plan, and later ones NAME.TARGET.plan.
    """
    toolchain = toolchain.for_precision(component.precision)
    key = COMPILE.key(args := (component.key, toolchain))
    others = tuple(plan for plan in component.plans if not toolchain.replaces(plan))
    old = next(filter(toolchain.replaces, component.plans), None)
    if old and old.key == key and not update.force and update.intact(*old.paths()):
        say(f"Reusing {old.path}")
        return component.with_(plan=old.path)
    kind = card_label(toolchain.card) if toolchain.card else toolchain.compiler
    endings = (".plan", f".{toolchain.target}.plan", f".{toolchain.target}.{kind}.plan")
    names = (str(PurePosixPath(component.onnx).with_suffix(ending)) for ending in endings)
    path = old.path if old else next(name for name in names if all(name != plan.path for plan in others))

    def compile_graph(folder: Path) -> list[str]:
        title = f"Compiling {component.onnx} for {toolchain.target} with {toolchain.compiler}"
        onnx, weights_gib = update.locate(component.onnx), update.locate(component.data).stat().st_size / GIB
        with announced(title), expecting(title, _COMPILE_S + _COMPILE_S_PER_GIB * weights_gib):
            listing = compile_in_worker(
                title, onnx, folder / _PLAN, component.signature, toolchain, timing_cache
            )
        if listing is None:
            return []
        (folder / _LISTING).write_text(listing.model_dump_json())
        return list(fallbacks(listing, component.quantized))

    compiled = update.store.run(COMPILE, args, compile_graph)
    if compiled.result:
        warn(
            f"{toolchain.compiler} left {len(compiled.result)} quantized layers of {component.onnx} in 16 or "
            f"32 bits, where rounding costs quality and saves no time: {some(compiled.result)}. "
            "`trtcmp inspect` lists them, and --ignored-layers leaves them out."
        )
    plan = Plan(path=update.add(path, compiled.folder / _PLAN), key=key, **dict(toolchain))
    if (compiled.folder / _LISTING).exists():
        plan = plan.with_(listing=update.add(f"{path}.{_LISTING}", compiled.folder / _LISTING))
    return component.with_(plan=path, plans=(*others, plan))
