"""Model families: the facts about a model that recording its pipeline cannot reveal.

Each module of `families` defines one `Family`. A pipeline that belongs to none gets the defaults.
"""

import importlib
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch

from trtcmp._core.pipelines import families
from trtcmp._core.pipelines.ip_adapter import SCALES, scaled_by
from trtcmp._core.pipelines.protocol import Pipeline, parameters

Arguments = dict[str, Any]  # the keyword arguments of a call of a pipeline, or of one of its components
_Calling = Callable[[Pipeline, Arguments], AbstractContextManager[Arguments]]
_EagerCall = Callable[[Callable[..., Any], Arguments], object]
_Encoding = Callable[[Arguments, Callable[[Arguments], Any]], object]


@dataclass(frozen=True)
class Family:
    """The settings and hooks of one family of models. By default a hook changes nothing."""

    # The names of the denoiser classes that mark a pipeline as a member.
    denoisers: tuple[str, ...] = ()
    # Returns globs of the denoiser's modules to keep in 16 bits, in addition to the recipe's.
    skip_list: Callable[[torch.nn.Module], list[str]] = lambda denoiser: []
    # The 16-bit dtype to use when the weights are stored in FP32.
    dtype: str = "float16"
    # The denoiser's inputs that must stay in FP32, as the timestep always does.
    fp32_inputs: tuple[str, ...] = ()
    # The arguments that its pipelines need in order to run at a small size.
    small_call: dict[str, object] = field(default_factory=dict)
    # Whether `image` applies to the whole batch, so that a list does not mean one image for each output.
    shared_image: bool = False
    # Wraps each call of the pipeline, and yields the arguments to make it with.
    calling: _Calling = lambda pipeline, arguments: nullcontext(arguments)
    # Returns how many tokens of a prompt are kept, from a call's arguments and the tokenizer's limit.
    token_limit: Callable[[Pipeline, Arguments, int], int] = lambda pipeline, arguments, limit: limit
    # Turns the denoiser's arguments into equivalent ones that a graph can take.
    denoiser_arguments: Callable[[Arguments], Arguments] = lambda arguments: arguments
    # Calls the PyTorch denoiser with the result of `denoiser_arguments`, converting it back if need be.
    eager_call: _EagerCall = lambda method, arguments: method(**arguments)
    # Does what the pipeline's loop does after guidance, from the guided and the conditional prediction.
    after_guidance: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = lambda guided, conditional: guided
    # Makes a text encoder's call, with arguments that a graph can take.
    encoding: _Encoding = lambda arguments, call: call(arguments)
    # Wraps each call of the denoiser, whether PyTorch computes it or traces it.
    running: Callable[[torch.nn.Module, Arguments], AbstractContextManager[None]] = lambda *_: nullcontext()
    # Wraps the export of any of the pipeline's modules, and makes that module traceable.
    exporting: Callable[[torch.nn.Module], AbstractContextManager[None]] = lambda module: nullcontext()


@cache
def _by_denoiser() -> dict[str, Family]:
    """Import every module of `families`, and index the families by their denoisers' class names."""
    modules = [f"{families.__name__}.{module.name}" for module in pkgutil.iter_modules(families.__path__)]
    known = [importlib.import_module(module).FAMILY for module in modules]
    return {denoiser: family for family in known for denoiser in family.denoisers}


def family_with(*class_names: str) -> Family:
    """Return the family of a pipeline that has components of these classes."""
    return next((_by_denoiser()[name] for name in class_names if name in _by_denoiser()), Family())


def family_of(pipeline: Pipeline) -> Family:
    """Return the pipeline's family. A `trtcmp.Model` gets only what concerns the denoiser."""
    family = family_with(*(type(component).__name__ for component in pipeline.components.values()))
    if has_own_sampler(pipeline):
        return replace(family, calling=Family().calling, small_call={}, shared_image=False)
    return family


def has_own_sampler(pipeline: Pipeline) -> bool:
    """Return whether this wraps a `trtcmp.Model`, whose denoising loop is the user's function."""
    return getattr(pipeline, "own_sampler", False)


def small_call(pipeline: Pipeline) -> Arguments:
    """Return the arguments of the family's `small_call` that this pipeline accepts."""
    accepted = parameters(pipeline)
    return {name: value for name, value in family_of(pipeline).small_call.items() if name in accepted}


def run_module(module: torch.nn.Module, method: Callable[..., object], /, **arguments: Any) -> object:
    """Call one of the module's methods with a graph's arguments, under the hooks of its family."""
    family = family_with(type(module).__name__)
    with scaled_by(module, arguments.pop(SCALES, None)), family.running(module, arguments):
        return family.eager_call(method, arguments)
