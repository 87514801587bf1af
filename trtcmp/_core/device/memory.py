"""How much GPU memory each stage needs, and where its work goes when that is not free."""

import gc
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any, TypeVar

import torch

from trtcmp._bundle.bundle import Bundle
from trtcmp._core.compiler.compatibility import plan_for_this_machine
from trtcmp._core.device import cuda
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError

# FLUX's VAE holds 1.5 KiB of activations for each pixel in 16 bits (benchmarks/gpu_memory.py), which is more
# than its other components do. The rest is for cuDNN's workspace, CUDA graphs and gaps between blocks.
_WORKING_BYTES_PER_PIXEL = 3 << 10
_FRAMES_PER_IMAGE = 16  # a video has a quarter of the tokens for each frame, and is decoded in pieces

Result = TypeVar("Result")

# Only PyTorch's allocator raises OutOfMemoryError. CUDA itself and its libraries say it in words.
_NO_ROOM = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")


def gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"


def working_bytes(served: Mapping[str, tuple[int, int]]) -> int:
    """An estimate of what a pipeline needs besides weights and engines, at the largest of these sizes."""
    most = {name: ends[1] for name, ends in served.items()}
    images = most["batch_size"] * max(1, most.get("num_frames", 1) / _FRAMES_PER_IMAGE)
    return int(images * most["height"] * most["width"] * _WORKING_BYTES_PER_PIXEL)


def weight_bytes(module: Any) -> int:
    """For a weightless one, what it would have."""
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def is_weightless(module: Any) -> bool:
    return any(weight.is_meta for weight in module.parameters())


def plan_bytes(bundle: Bundle, path: str) -> int:
    """Nearly all of a plan is weights."""
    return bundle.manifest.files[path].bytes


def release_memory() -> None:
    gc.collect()  # cycles may hold an earlier stage's pipeline
    cuda.release()


def check_room(
    modules: Mapping[str, Any],
    working: int,
    *,
    whole: bool,
    bundle: Bundle | None = None,
    variants: Sequence[str] = (),
    advice: str = "",
) -> None:
    """Refuse a stage whose weights cannot fit, and warn of one that leaves less than `working` bytes.

    `modules` are about to move to the GPU and stay there. The stages are each of the bundle's `variants`
    and, with `whole`, PyTorch running every module, those that are weightless now included. A message has
    the remedies for all of the stages, and then `advice`, so that one more try is enough.
    """
    release_memory()
    free, sizes = cuda.free_bytes(), {name: weight_bytes(module) for name, module in modules.items()}
    stages = [_Stage("The PyTorch pipeline", sum(sizes.values()))] * whole
    stages += [_variant_stage(bundle, variant, sizes) for variant in variants if bundle]
    tight = [stage for stage in stages if stage.weights and stage.weights + working > free]
    remedies = _remedies(tight, free - working, bundle)
    for stage in sorted(tight, key=lambda stage: stage.streamable - stage.weights):
        message = (
            f"{stage.name} needs {gib(stage.weights)} of GPU memory for weights and about {gib(working)} "
            f"to work in, and {gib(free)} are free."
        )
        message += " What does not fit is streamed from the host, which is slow." * bool(stage.streamable)
        message += f" To make room, {', and '.join(remedies)}." * bool(remedies)
        if stage.weights - stage.streamable > free:
            raise InputError(f"{message} {advice}".rstrip())
        warn(message)


@dataclass(frozen=True)
class _Stage:
    """Bytes of weights."""

    name: str
    pytorch: int
    variant: str = ""
    plans: int = 0  # of those that were not compiled to stream
    streamable: int = 0
    swapped: int = 0  # in the buffers of --swap-lora, which never stream

    @property
    def weights(self) -> int:
        return self.pytorch + self.plans + self.streamable + self.swapped


def _variant_stage(bundle: Bundle, variant: str, sizes: Mapping[str, int]) -> _Stage:
    components = bundle.manifest.variants[variant].components
    plans = [plan_for_this_machine(bundle, component) for component in components.values()]
    swapped = [spec for component in components.values() for spec in component.signature.weights]
    return _Stage(
        f"The variant {variant}",
        sum(size for name, size in sizes.items() if name not in components),
        variant,
        sum(plan_bytes(bundle, plan.path) for plan in plans if not plan.weight_streaming),
        sum(plan_bytes(bundle, plan.path) for plan in plans if plan.weight_streaming),
        sum(prod(spec.shape) * getattr(torch, spec.dtype).itemsize for spec in swapped),
    )


def _remedies(stages: Sequence[_Stage], room: int, bundle: Bundle | None) -> list[str]:
    """All that it takes to bring the weights of every stage within `room` bytes."""
    remedies = ["pass --offload"] if any(stage.pytorch for stage in stages) else []
    too_large = [stage for stage in stages if stage.plans + stage.swapped > max(room, 0)]
    if any(stage.swapped for stage in too_large):
        remedies.append(
            "build again with --no-swap-lora --weight-streaming, as swappable weights cannot stream"
        )
    elif bundle and too_large:
        variants = [word for stage in too_large for word in ("--variant", stage.variant)]
        command = shlex.join(["trtcmp", "compile", str(bundle.root), *variants, "--weight-streaming"])
        remedies.append(f"first run `{command}`")
    return remedies


def sharing_the_gpu(bundle: Bundle, variant: str) -> Iterator[tuple[str, int]]:
    """Each component when its turn to open comes, and the bytes that it must leave free if it can stream.

    Those come last, the smallest first, and each may take an equal part of what is left.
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
    """`work` on the GPU, or on the CPU if none has room. For a child process: it turns TF32 off for good."""
    if cuda.available():
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        try:
            return work(cuda.device())
        except RuntimeError as error:
            if not any(words in str(error) for words in _NO_ROOM):
                raise
            warn(f"The GPU has no room for {what}, so the CPU takes over, which is far slower.")
        finally:
            with suppress(RuntimeError):  # there was no room even for a context
                cuda.release()  # other processes need the memory next
    return work(torch.device("cpu"))
