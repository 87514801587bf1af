"""Estimating how much GPU memory a stage needs, and deciding what to do when that much is not free."""

import gc
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import torch

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import MAIN_DENOISERS, Component
from trtcmp._core.compiler.compatibility import plan_for_this_machine
from trtcmp._core.device import cuda
from trtcmp._util.console import format_bytes, warn
from trtcmp._util.errors import InputError

# FLUX's VAE holds 1.5 KiB of activations for each pixel in 16 bits (benchmarks/gpu_memory.py), which is more
# than its other components do. The rest is for cuDNN's workspace, CUDA graphs and gaps between blocks.
_WORKING_BYTES_PER_PIXEL = 3 << 10
# This many video frames need as much as one image: each has a quarter of the tokens, and a video is decoded
# in pieces.
_FRAMES_PER_IMAGE = 16
# With --tensor-parallel, about this share of a transformer's weights stays whole on every rank.
_UNSPLIT_SHARE = 0.05
_MOST_RANKS = 8  # in one machine
# Only PyTorch's allocator raises OutOfMemoryError. CUDA and its libraries raise a RuntimeError with these.
_OUT_OF_MEMORY_PHRASES = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")

Result = TypeVar("Result")


def working_bytes(shape_ranges: Mapping[str, tuple[int, int]]) -> int:
    """Estimate what a pipeline needs besides weights and engines, at the largest size of the shape ranges."""
    largest = {name: most for name, (_, most) in shape_ranges.items()}
    images = largest["batch_size"] * max(1, largest.get("num_frames", 1) / _FRAMES_PER_IMAGE)
    return int(images * largest["height"] * largest["width"] * _WORKING_BYTES_PER_PIXEL)


def weight_bytes(module: torch.nn.Module) -> int:
    """Return the size of the module's parameters and buffers, counting those that were never loaded."""
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def is_weightless(module: torch.nn.Module) -> bool:
    """Return whether the module's weights were left unloaded, as they are when an engine replaces it."""
    return any(weight.is_meta for weight in module.parameters())


def plan_bytes(bundle: Bundle, path: str) -> int:
    """Return a plan's file size, which stands for its weights since they are nearly all of it."""
    return bundle.manifest.files[path].bytes


def release_memory() -> None:
    """Free the memory of objects that are no longer used, and hand it back to the driver."""
    gc.collect()  # reference cycles may hold an earlier stage's pipeline
    cuda.release()


def check_room(
    modules: Mapping[str, torch.nn.Module],
    working: int,
    *,
    eager: bool,
    bundle: Bundle | None = None,
    variants: Sequence[str] = (),
    advice: str = "",
) -> None:
    """Refuse a stage whose weights cannot fit on the GPU, and warn of one that leaves under `working` bytes.

    `modules` are about to move to the GPU and stay there. Each of the bundle's `variants` is a stage. With
    `eager`, so is eager PyTorch, which needs every module, even those that are weightless now. A refusal
    gives the remedies for all the stages and then `advice`, so that one more try is enough.
    """
    release_memory()
    free, sizes = cuda.free_bytes(), {name: weight_bytes(module) for name, module in modules.items()}
    stages = [_StageWeights(pytorch=sum(sizes.values()))] if eager else []
    stages += [_variant_weights(bundle, variant, sizes) for variant in variants if bundle]
    tight = [stage for stage in stages if stage.total and stage.total + working > free]
    remedies = _remedies(tight, free - working, bundle)
    for stage in sorted(tight, key=lambda stage: stage.resident, reverse=True):
        subject = f"The variant {stage.variant}" if stage.variant else "The PyTorch pipeline"
        message = (
            f"{subject} needs {format_bytes(stage.total)} of GPU memory for weights and about "
            f"{format_bytes(working)} to work in, and {format_bytes(free)} are free."
        )
        if stage.streaming_plans:
            message += " What does not fit is streamed from the host, which is slow."
        if remedies:
            message += f" To make room, {', and '.join(remedies)}."
        message += _split_that_fits(stage, free - working, bundle)
        if stage.resident > free:
            raise InputError(f"{message} {advice}".rstrip())
        warn(message)


@dataclass(frozen=True)
class _StageWeights:
    """The bytes of weights that one stage needs, by where they are held."""

    pytorch: int  # in the modules that PyTorch runs
    variant: str = ""  # empty for eager PyTorch
    resident_plans: int = 0  # in plans that were compiled without weight streaming
    streaming_plans: int = 0
    swappable: int = 0  # in the buffers of --swap-lora, which never stream

    @property
    def resident(self) -> int:
        """The bytes that must be on the GPU."""
        return self.pytorch + self.resident_plans + self.swappable

    @property
    def total(self) -> int:
        return self.resident + self.streaming_plans


def _variant_weights(bundle: Bundle, variant: str, module_bytes: Mapping[str, int]) -> _StageWeights:
    """Add up a variant's plans, and the modules that it has no engine for."""
    components = bundle.manifest.variants[variant].components
    plans = [
        plan_for_this_machine(bundle, graph) for graph in bundle.manifest.variants[variant].graphs_of_one_rank
    ]
    return _StageWeights(
        pytorch=sum(size for name, size in module_bytes.items() if name not in components),
        variant=variant,
        resident_plans=sum(plan_bytes(bundle, plan.path) for plan in plans if not plan.weight_streaming),
        streaming_plans=sum(plan_bytes(bundle, plan.path) for plan in plans if plan.weight_streaming),
        swappable=sum(component.signature.swappable_bytes for component in components.values()),
    )


def _remedies(stages: Sequence[_StageWeights], room_bytes: int, bundle: Bundle | None) -> list[str]:
    """List what the user must do to bring the weights of every stage within `room_bytes`."""
    remedies = ["pass --offload"] if any(stage.pytorch for stage in stages) else []
    too_large = [stage for stage in stages if stage.resident_plans + stage.swappable > max(room_bytes, 0)]
    if any(stage.swappable for stage in too_large):
        remedies.append(
            "build again with --no-swap-lora --weight-streaming, as swappable weights cannot stream"
        )
    elif bundle and too_large:
        variants = [word for stage in too_large for word in ("--variant", stage.variant)]
        command = shlex.join(["trtcmp", "compile", str(bundle.root), *variants, "--weight-streaming"])
        remedies.append(f"first run `{command}`")
    return remedies


def _split_that_fits(stage: _StageWeights, room_bytes: int, bundle: Bundle | None) -> str:
    """Say over how many GPUs a variant's denoisers must be split to fit, if any likely number would do."""
    if bundle is None or not stage.variant:
        return ""
    variant = bundle.manifest.variants[stage.variant]
    denoisers = sum(
        _engine_bytes(bundle, variant.components[name])
        for name in MAIN_DENOISERS
        if name in variant.components
    )
    others = stage.total - stage.pytorch - denoisers  # --offload takes care of PyTorch's
    for ranks in range(variant.tensor_ranks + 1, _MOST_RANKS + 1) if denoisers + others > room_bytes else ():
        if (
            others + denoisers * _share_of_weights(ranks) / _share_of_weights(variant.tensor_ranks)
            <= room_bytes
        ):
            return f" With {ranks} such GPUs, it should fit if you build it with --tensor-parallel {ranks}."
    return ""


def _share_of_weights(tensor_ranks: int) -> float:
    return _UNSPLIT_SHARE + (1 - _UNSPLIT_SHARE) / tensor_ranks


def _engine_bytes(bundle: Bundle, graph: Component) -> int:
    return plan_bytes(bundle, plan_for_this_machine(bundle, graph).path) + graph.signature.swappable_bytes


def sharing_the_gpu(bundle: Bundle, variant: str) -> Iterator[tuple[str, int]]:
    """Yield a variant's components in the order to open them, each with the bytes that it must leave free.

    Only a plan that streams its weights can obey that limit. Those plans come last, the smallest first, and
    each may take an equal share of the memory that is spare when it is reached.
    """
    components = bundle.manifest.variants[variant].components
    plans = {name: plan_for_this_machine(bundle, component) for name, component in components.items()}
    order = sorted(plans, key=lambda n: (plans[n].weight_streaming, plan_bytes(bundle, plans[n].path)))
    working = working_bytes(bundle.manifest.served)
    for position, name in enumerate(order):
        cuda.release()
        free = cuda.free_bytes()
        yield name, free - max(free - working, 0) // (len(order) - position)


def on_best_device(what: str, work: Callable[[torch.device], Result]) -> Result:
    """Run `work` on the GPU, or on the CPU if there is no GPU or it runs out of memory.

    Call this only in a child process, because it turns TF32 off for good. `what` names the work in a warning.
    """
    if cuda.available():
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        try:
            return work(cuda.device())
        except RuntimeError as error:
            if not any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES):
                raise
            warn(f"The GPU has no room for {what}, so the CPU takes over, which is far slower.")
        finally:
            with suppress(RuntimeError):  # raised if there was no room even for a CUDA context
                cuda.release()  # other processes need the memory next
    return work(torch.device("cpu"))
