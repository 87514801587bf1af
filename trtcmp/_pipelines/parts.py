"""The components of a pipeline that can become engines, and a way into their calls."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from trtcmp._bundle.manifest import MAIN_DENOISERS
from trtcmp._core.errors import InputError, choose
from trtcmp._pipelines.calls import Call
from trtcmp._pipelines.family import Arguments, family_of, run_module
from trtcmp._pipelines.ip_adapter import processors, scale_argument
from trtcmp._pipelines.mixed_dtypes import in_own_dtype, narrowing_layers
from trtcmp._pipelines.patching import replaced

DENOISERS = (*MAIN_DENOISERS, "controlnet")
_OTHERS = ("text_encoder", "text_encoder_2", "text_encoder_3", "vae_decoder")


@dataclass(frozen=True)
class Part:
    name: str

    @property
    def role(self) -> Literal["denoiser", "text_encoder", "vae_decoder"]:
        if self.name in DENOISERS:
            return "denoiser"
        return "vae_decoder" if self.name == "vae_decoder" else "text_encoder"

    @property
    def attribute(self) -> str:
        return "vae" if self.role == "vae_decoder" else self.name

    @property
    def method(self) -> str:
        return "decode" if self.role == "vae_decoder" else "forward"

    def module(self, pipeline: Any) -> torch.nn.Module:
        return getattr(pipeline, self.attribute)


def find_parts(pipeline: Any, asked: Sequence[str] = ()) -> list[Part]:
    """The denoisers, and the other components that are asked for by name or as "all"."""
    parts = [Part(name) for name in DENOISERS + _OTHERS]
    present = [part for part in parts if isinstance(getattr(pipeline, part.attribute, None), torch.nn.Module)]
    if not any(part.role == "denoiser" for part in present):
        raise InputError(
            f"{type(pipeline).__name__} has no denoiser: no component is a unet or a transformer."
        )
    names = {
        choose("component", name, ["all", "denoiser", *(part.name for part in present)]) for name in asked
    }
    return [part for part in present if part.role == "denoiser" or names & {part.name, "all"}]


def unbuilt_denoisers(pipeline: Any) -> list[str]:
    """The components of a denoiser's class, under a name that is not one of `DENOISERS`."""
    kinds = {type(part.module(pipeline)) for part in find_parts(pipeline)}
    return [
        name for name, each in pipeline.components.items() if type(each) in kinds and name not in DENOISERS
    ]


@torch.no_grad()
def run_call(pipeline: Any, part: Part, call: Call, forward: Callable[..., Any]) -> Any:
    """Make a recorded call again, of the part's module or of what stands for it."""
    device = pipeline._execution_device
    tensors = {name: tensor.to(device) for name, tensor in call.tensors.items()}
    with narrowing_layers():
        return run_module(part.module(pipeline), forward, **replace(call, tensors=tensors).arguments())


@contextmanager
def intercepted(
    pipeline: Any, part: Part, handle: Callable[[Call, Callable[[], Any]], Any]
) -> Iterator[None]:
    """Answer the pipeline's calls of `part` with `handle(call, proceed)`; `proceed()` makes the call."""
    module = part.module(pipeline)
    original = getattr(module, part.method)
    signature = inspect.signature(getattr(type(module), part.method))
    family, adapted = family_of(pipeline), processors(module)

    def answer(arguments: Arguments) -> Any:
        # Some pipelines hand the VAE their generator, which no graph reads.
        call = Call.of({name: value for name, value in arguments.items() if name != "generator"})
        return handle(call, lambda: run_module(module, original, **in_own_dtype(pipeline, module, arguments)))

    def method(*args: Any, **kwargs: Any) -> Any:
        _, *positional = signature.bind_partial(module, *args).arguments.items()
        arguments = dict(positional) | kwargs
        if part.role == "denoiser":
            arguments = family.denoiser_arguments(arguments) | scale_argument(adapted)
        return family.encoding(arguments, answer) if part.role == "text_encoder" else answer(arguments)

    with replaced(module, part.method, method):
        yield


@contextmanager
def all_intercepted(
    pipeline: Any, names: Iterable[str], handle: Callable[[str, Call, Callable[[], Any]], Any]
) -> Iterator[None]:
    """As `intercepted`, for several parts. `handle` gets the part's name first."""
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(intercepted(pipeline, Part(name), partial(handle, name)))
        yield
