"""What cannot be learnt by recording a pipeline. A pipeline with no family gets the defaults."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch

from trtcmp._core.pipelines import families
from trtcmp._core.pipelines.ip_adapter import SCALES, scaled_by
from trtcmp._core.pipelines.protocol import Pipeline

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Family:
    denoisers: tuple[str, ...] = ()  # the classes that mark a pipeline as this family's
    # Globs of the denoiser's modules that stay unquantized, beside those of the recipe.
    skip_list: Callable[[Any], list[str]] = lambda denoiser: []
    dtype: str = "float16"  # for weights that are stored in FP32
    fp32_inputs: tuple[str, ...] = ()  # the arguments that, like the timestep, 16 bits would spoil
    small_call: Arguments = field(default_factory=dict)  # what its pipelines need to run at a small size
    one_picture: bool = False  # whether `image` serves a whole batch, and a list is not one for each output
    # Turns the sampling options into the pipeline's arguments, for the span of one call.
    calling: Callable[[Any, Arguments], AbstractContextManager[Arguments]] = lambda pipeline, a: nullcontext(
        a
    )
    # Turns the denoiser's arguments into equivalent ones that a graph can take.
    denoiser_arguments: Callable[[Arguments], Arguments] = lambda arguments: arguments
    # The way back: calls the denoiser's own method with those.
    stock_call: Callable[[Callable[..., Any], Arguments], Any] = lambda method, arguments: method(**arguments)
    # What its loop does after guidance, given the guided prediction and the conditional one.
    after_guidance: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = lambda guided, conditional: guided
    # Makes a text encoder's call with arguments that a graph can take.
    encoding: Callable[[Arguments, Callable[[Arguments], Any]], Any] = lambda arguments, call: call(arguments)
    # Holds for each call of the denoiser, whether PyTorch computes it or traces it.
    running: Callable[[Any, Arguments], AbstractContextManager[Any]] = lambda denoiser, a: nullcontext()
    # Makes one of the pipeline's modules traceable, for the span of its export.
    exporting: Callable[[torch.nn.Module], AbstractContextManager[Any]] = lambda module: nullcontext()


@cache
def _by_denoiser() -> dict[str, Family]:
    modules = [f"{families.__name__}.{found.name}" for found in pkgutil.iter_modules(families.__path__)]
    known = [importlib.import_module(module).FAMILY for module in modules]
    return {denoiser: family for family in known for denoiser in family.denoisers}


def family_with(*class_names: str) -> Family:
    """The family of a pipeline that has components of these classes."""
    return next((_by_denoiser()[name] for name in class_names if name in _by_denoiser()), Family())


def run_module(module: torch.nn.Module, method: Callable[..., Any], /, **arguments: Any) -> Any:
    """Call one of the module's methods as its family needs it to be run."""
    family = family_with(type(module).__name__)
    with scaled_by(module, arguments.pop(SCALES, None)), family.running(module, arguments):
        return family.stock_call(method, arguments)


def has_own_sampler(pipeline: Pipeline) -> bool:
    return getattr(pipeline, "own_sampler", False)


def family_of(pipeline: Pipeline) -> Family:
    family = family_with(*(type(component).__name__ for component in pipeline.components.values()))
    if has_own_sampler(pipeline):  # a user's function is not the family's pipeline
        return replace(family, calling=Family().calling, small_call={}, one_picture=False)
    return family


def small_call(pipeline: Pipeline) -> Arguments:
    """Those of the family's that this pipeline takes."""
    accepted = inspect.signature(pipeline.__call__).parameters
    return {name: value for name, value in family_of(pipeline).small_call.items() if name in accepted}
