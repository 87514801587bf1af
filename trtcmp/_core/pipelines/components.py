"""The components of a pipeline that can become engines: finding, calling and intercepting them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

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

if TYPE_CHECKING:
    from diffusers import ModelMixin

DENOISERS = (*MAIN_DENOISERS, "controlnet")  # always built
_OPTIONAL = ("text_encoder", "text_encoder_2", "text_encoder_3", "vae_decoder")  # built on request


@dataclass(frozen=True)
class PipelineComponent:
    """Where a component is in a pipeline: which attribute holds its module, and which method runs it."""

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


def find_components(pipeline: Pipeline, requested: Sequence[str] = ()) -> list[PipelineComponent]:
    """Return the denoisers, followed by the other components that are requested by name or as "all"."""
    present = [
        component
        for component in map(PipelineComponent, DENOISERS + _OPTIONAL)
        if isinstance(getattr(pipeline, component.attribute, None), torch.nn.Module)
    ]
    if not any(component.role == "denoiser" for component in present):
        raise InputError(
            f"{type(pipeline).__name__} has no denoiser: no component is a unet or a transformer."
        )
    choices = ["all", "denoiser", *(component.name for component in present)]
    names = {choose("component", name, choices) for name in requested}
    return [
        component for component in present if component.role == "denoiser" or names & {component.name, "all"}
    ]


def main_denoiser(pipeline: Pipeline) -> "ModelMixin":
    """Return the module of the pipeline's first denoiser."""
    return find_components(pipeline)[0].module(pipeline)


def unbuilt_denoisers(pipeline: Pipeline) -> list[str]:
    """Name the components that have a denoiser's class, but are not built since `DENOISERS` omits them."""
    classes = {type(component.module(pipeline)) for component in find_components(pipeline)}
    return [
        name
        for name, value in pipeline.components.items()
        if type(value) in classes and name not in DENOISERS
    ]


def widen_components(pipeline: Pipeline, built: Sequence[str], precisions: Mapping[str, str]) -> None:
    """Cast the components of a 16-bit pipeline to the dtypes that they are calibrated in.

    A VAE decoder gets FP32, where values that would overflow FP16 can be measured. That costs little,
    since it runs only once for each sample.
    """
    for name in built:
        if name == "vae_decoder":
            pipeline.vae.encode = partial(_with_fp32_input, pipeline.vae.float().encode)
        elif dtype := FLOAT_DTYPES.get(precisions.get(name, "")):
            torch.nn.Module.to(getattr(pipeline, name), getattr(torch, dtype))


def _with_fp32_input(
    method: Callable[..., object], x: torch.Tensor, *args: object, **kwargs: object
) -> object:
    return method(x.float(), *args, **kwargs)


def narrowing_layers() -> AbstractContextManager[None]:
    """Make 16-bit linear layers cast an FP32 input to the dtype of their weights.

    A recorded call has its timestep in FP32, and some denoisers give its embedding the same dtype.
    """

    def linear(
        original: Callable[..., torch.Tensor],
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        wider = input.dtype == torch.float32 and weight.dtype in (torch.float16, torch.bfloat16)
        return original(input.to(weight.dtype) if wider else input, weight, bias)

    return wrapped(functional, "linear", linear)


@torch.no_grad()
def run_call(
    pipeline: Pipeline, component: PipelineComponent, call: Call, forward: Callable[..., object]
) -> object:
    """Repeat a recorded call. `forward` is the component's method, or a stand-in for it."""
    device = pipeline._execution_device
    tensors = {name: tensor.to(device) for name, tensor in call.tensors.items()}
    with narrowing_layers():
        return run_module(component.module(pipeline), forward, **replace(call, tensors=tensors).arguments())


@contextmanager
def intercepted(
    pipeline: Pipeline, component: PipelineComponent, handle: Callable[[Call, Callable[[], Any]], object]
) -> Iterator[None]:
    """Send the pipeline's calls of a component to `handle(call, proceed)`. `proceed()` runs the module."""
    module = component.module(pipeline)
    original = getattr(module, component.method)
    signature = inspect.signature(getattr(type(module), component.method))
    family, ip_processors = family_of(pipeline), processors(module)

    def dispatch(arguments: Arguments) -> object:
        # Some pipelines hand the VAE their generator, which no graph reads.
        call = Call.of({name: value for name, value in arguments.items() if name != "generator"})
        return handle(call, lambda: run_module(module, original, **_cast_inputs(pipeline, module, arguments)))

    def method(*args: object, **kwargs: object) -> object:
        _, *positional = signature.bind_partial(module, *args).arguments.items()
        arguments = dict(positional) | kwargs
        if component.role == "denoiser":
            arguments = family.denoiser_arguments(arguments) | scale_argument(ip_processors)
        return (
            family.encoding(arguments, dispatch) if component.role == "text_encoder" else dispatch(arguments)
        )

    with replaced(module, component.method, method):
        yield


@contextmanager
def all_intercepted(
    pipeline: Pipeline, names: Iterable[str], handle: Callable[[str, Call, Callable[[], Any]], object]
) -> Iterator[None]:
    """Apply `intercepted` to several components. `handle` gets the component's name first."""
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(intercepted(pipeline, PipelineComponent(name), partial(handle, name)))
        yield


def _cast_inputs(pipeline: Pipeline, module: "ModelMixin", arguments: Arguments) -> Arguments:
    """Cast a call's tensors to the module's dtype, as its engine would, if the pipeline mixes dtypes."""
    dtypes = {getattr(component, "dtype", None) for component in pipeline.components.values()} - {None}
    if len(dtypes) < 2:
        return arguments
    dtype, fp32_inputs = module.dtype, (TIMESTEP, *family_of(pipeline).fp32_inputs)

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return {
        name: value if name in fp32_inputs else tree_map_only(torch.Tensor, cast, value)
        for name, value in arguments.items()
    }
