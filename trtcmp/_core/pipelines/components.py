"""The components of a pipeline that can become engines: finding them, and intercepting their calls."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from trtcmp._bundle.manifest import MAIN_DENOISERS
from trtcmp._config.precisions import FLOAT_DTYPES
from trtcmp._core.pipelines.calls import TIMESTEP, Call
from trtcmp._core.pipelines.family import Arguments, family_of, run_module
from trtcmp._core.pipelines.ip_adapter import processors, scale_argument
from trtcmp._core.pipelines.patching import replaced, wrapped
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError, choose

DENOISERS = (*MAIN_DENOISERS, "controlnet")
_OTHERS = ("text_encoder", "text_encoder_2", "text_encoder_3", "vae_decoder")


def widen_components(pipeline: Pipeline, built: Sequence[str], precisions: Mapping[str, str]) -> None:
    """Give the components of a 16-bit pipeline the dtypes to calibrate in.

    A VAE decoder runs once a sample, so it gets FP32: there an overflow of FP16 can be measured.
    """
    for name in built:
        if name == "vae_decoder":
            _widen_vae(pipeline.vae)
        elif dtype := FLOAT_DTYPES.get(precisions.get(name, "")):
            torch.nn.Module.to(getattr(pipeline, name), getattr(torch, dtype))


def _widen_vae(vae: Any) -> None:
    encode = vae.float().encode
    vae.encode = lambda x, *args, **kwargs: encode(x.float(), *args, **kwargs)


def narrowing_layers() -> AbstractContextManager[None]:
    """For a recorded call. Its timestep is in FP32, and some denoisers give that type to its embedding."""

    def linear(original: Any, input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
        wider = input.dtype == torch.float32 and weight.dtype in (torch.float16, torch.bfloat16)
        return original(input.to(weight.dtype) if wider else input, weight, bias)

    return wrapped(functional, "linear", linear)


def in_own_dtype(pipeline: Pipeline, module: Any, arguments: Arguments) -> Arguments:
    """In a pipeline of several dtypes, cast a call's tensors as the component's engine would."""
    dtypes = {getattr(each, "dtype", None) for each in pipeline.components.values()} - {None}
    if len(dtypes) < 2:
        return arguments
    dtype, kept = module.dtype, (TIMESTEP, *family_of(pipeline).fp32_inputs)

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return {
        name: value if name in kept else tree_map_only(torch.Tensor, cast, value)
        for name, value in arguments.items()
    }


@dataclass(frozen=True)
class PipelineComponent:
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

    def module(self, pipeline: Pipeline) -> torch.nn.Module:
        return getattr(pipeline, self.attribute)


def find_components(pipeline: Pipeline, asked: Sequence[str] = ()) -> list[PipelineComponent]:
    """The denoisers, and the other components that are asked for by name or as "all"."""
    parts = [PipelineComponent(name) for name in DENOISERS + _OTHERS]
    present = [part for part in parts if isinstance(getattr(pipeline, part.attribute, None), torch.nn.Module)]
    if not any(part.role == "denoiser" for part in present):
        raise InputError(
            f"{type(pipeline).__name__} has no denoiser: no component is a unet or a transformer."
        )
    names = {
        choose("component", name, ["all", "denoiser", *(part.name for part in present)]) for name in asked
    }
    return [part for part in present if part.role == "denoiser" or names & {part.name, "all"}]


def unbuilt_denoisers(pipeline: Pipeline) -> list[str]:
    """The components of a denoiser's class, under a name that is not one of `DENOISERS`."""
    kinds = {type(part.module(pipeline)) for part in find_components(pipeline)}
    return [
        name for name, each in pipeline.components.items() if type(each) in kinds and name not in DENOISERS
    ]


@torch.no_grad()
def run_call(pipeline: Pipeline, part: PipelineComponent, call: Call, forward: Callable[..., Any]) -> Any:
    """Make a recorded call again, of the part's module or of what stands for it."""
    device = pipeline._execution_device
    tensors = {name: tensor.to(device) for name, tensor in call.tensors.items()}
    with narrowing_layers():
        return run_module(part.module(pipeline), forward, **replace(call, tensors=tensors).arguments())


@contextmanager
def intercepted(
    pipeline: Pipeline, part: PipelineComponent, handle: Callable[[Call, Callable[[], Any]], Any]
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
    pipeline: Pipeline, names: Iterable[str], handle: Callable[[str, Call, Callable[[], Any]], Any]
) -> Iterator[None]:
    """As `intercepted`, for several parts. `handle` gets the part's name first."""
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(intercepted(pipeline, PipelineComponent(name), partial(handle, name)))
        yield
