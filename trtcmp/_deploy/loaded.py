"""The pipeline that `trtcmp.load` returns: diffusers' own class, whose calls the engines answer."""

import atexit
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

import diffusers
import torch

from trtcmp._core.console import warn
from trtcmp._core.errors import InputError
from trtcmp._deploy.lora_methods import METHODS, LoraMethods
from trtcmp._engines.memory import modules_of
from trtcmp._inputs.sampling import PER_PROMPT, Sampling
from trtcmp._pipelines.family import Arguments, family_of
from trtcmp._pipelines.model import Model
from trtcmp._pipelines.patching import intercepted_calls, replaced, wrapped
from trtcmp._pipelines.running import (
    check_accepted,
    configured,
    dtypes_restored_on_failure,
    fp32_noise,
    parameters,
    sampling_arguments,
)
from trtcmp._runner.pipelines import host_pipeline
from trtcmp._runner.runner import open_runner
from trtcmp._runner.spec import Spec
from trtcmp._runner.swap import FaultWatch, swapped_in

# These would change the weightless stand-in of an engine, and so do nothing.
_COMPILED_IN = {
    "load_lora_weights": "Build a bundle with --lora, or with --swap-lora.",
    "fuse_lora": "Build a bundle with --lora. With --swap-lora, an adapter is fused as it is loaded.",
    "enable_freeu": "Enable it on the stock pipeline, and give that to trtcmp.build.",
    "load_ip_adapter": "Build a bundle with --ip-adapter.",
    "unload_ip_adapter": "Call set_ip_adapter_scale(0), or build a bundle with no --ip-adapter.",
    "save_pretrained": "Copy the bundle with `trtcmp pack`.",
}

# Engines have one set of buffers, and a call patches torch.randn, so calls take turns in the whole process.
_turn = threading.RLock()
_open: "WeakSet[Loaded]" = WeakSet()


class Loaded:
    """`pipeline.trtcmp`: what the pipeline runs on."""

    def __init__(self, spec: Spec, pipeline: Any) -> None:
        self.variant, self.runtime, self.files = spec.name, spec.runtime, spec.files()
        self._defaults, self._overruled = _defaults(pipeline, spec.sampling)
        with ExitStack() as stack:
            self._runner = stack.enter_context(open_runner(spec, pipeline))
            stack.enter_context(configured(pipeline, spec.sampling))
            # Between calls too, for encode_prompt and for the pipelines that from_pipe makes of this one.
            stack.enter_context(swapped_in(pipeline, self._runner.engines))
            stack.enter_context(intercepted_calls(pipeline, self._call))
            stack.enter_context(wrapped(pipeline, "to", self._to))
            for method in filter(partial(hasattr, pipeline), _COMPILED_IN):
                stack.enter_context(replaced(pipeline, method, partial(_refuse, method)))
            if self._runner.adapters:
                loras = LoraMethods(self._runner.adapters, list(modules_of(pipeline)), _turn)
                for method in METHODS:
                    stack.enter_context(replaced(pipeline, method, getattr(loras, method)))
            stack.enter_context(replaced(pipeline, "trtcmp", self))
            self._stack = stack.pop_all()

    @property
    def loop_reason(self) -> str | None:
        """Why calls take the pipeline's own loop. None if they are fused."""
        return self._runner.loops.reason

    def close(self) -> None:
        """Free the engines now, rather than when the pipeline is collected."""
        with _turn:
            self._stack.close()
            _open.discard(self)

    def _call(self, given: Arguments, proceed: Callable[..., Any]) -> Any:
        pipeline, watch = self._runner.pipeline, FaultWatch()
        completed = _completed(self._defaults, self._overruled, given)
        with (
            _turn,
            family_of(pipeline).calling(pipeline, completed) as arguments,
            fp32_noise(),
            dtypes_restored_on_failure(pipeline),
        ):
            result = self._runner.call(arguments, proceed, watch)
        if fault := watch.fault():
            warn(f"{self.variant} gave {fault}. Find the layer with `trtcmp compare --layers`.")
        return result

    def _to(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _turn:
            self._runner.loops.clear()  # they hold tensors of the old type and device
            return original(*args, **kwargs)


@atexit.register
def _close_all() -> None:
    """While torch and TensorRT can still be called."""
    for loaded in list(_open):
        loaded._stack.close()


def load_on_engines(spec: Spec) -> Any:
    if isinstance(spec.model, Model):
        raise InputError(
            "A trtcmp.Model is no diffusers pipeline. Sample it with trtcmp.generate(model=...)."
        )
    pipeline = host_pipeline(spec, [spec])
    if not isinstance(pipeline, diffusers.DiffusionPipeline):
        raise InputError(
            f"model is a {type(spec.model).__name__}, but must be a path, a Hub id or a pipeline."
        )
    if pipeline.__dict__.get("trtcmp") in _open:
        raise InputError("That pipeline is on engines already. Call its .trtcmp.close() first.")
    _open.add(Loaded(spec, pipeline))
    return pipeline


def _defaults(pipeline: Any, sampling: Sampling) -> tuple[Arguments, dict[str, set[str]]]:
    """The sampling as arguments, and for an argument the defaults that it stands in for.

    Pictures are not among them: each call brings its own. A family may call guidance by another name.
    """
    (plain, extra), accepted = sampling_arguments(sampling), parameters(pipeline)
    if sampling.negative_prompt is not None:
        plain["negative_prompt"] = sampling.negative_prompt
    if sampling.latents:  # a pipeline with no `latents` gets them in place of seeded noise
        plain["generator"] = torch.default_generator
    each = sampling.samples_per_prompt
    counts = dict.fromkeys(PER_PROMPT, each) | {"batch_size": max(sampling.batch_size, each)}
    defaults = plain | {name: count for name, count in counts.items() if name in accepted} | extra
    with family_of(pipeline).calling(pipeline, dict(defaults)) as mapped:
        unused = ({"height", "width", "fps"} & mapped.keys()) - {*accepted, *extra}  # a picture sets the size
        check_accepted(pipeline, sampling, [name for name in mapped if name not in unused])
        renamed = dict.fromkeys(mapped.keys() - defaults.keys(), defaults.keys() - mapped.keys())
    defaults = {name: value for name, value in defaults.items() if name not in unused}
    return defaults, renamed | {"negative_prompt_embeds": {"negative_prompt"}}


def _completed(defaults: Arguments, overruled: dict[str, set[str]], given: Arguments) -> Arguments:
    """None asks for the default, or for no prompt. Prompts become lists, as they were when judged."""
    dropped = {name for own, names in overruled.items() if given.get(own) is not None for name in names}
    arguments = {name: value for name, value in defaults.items() if name not in dropped}
    for name, value in given.items():
        if value is None and name in ("prompt", "negative_prompt"):
            arguments.pop(name, None)
        elif value is not None or name not in arguments:
            arguments[name] = value
    if isinstance(arguments.get("prompt"), str):
        arguments["prompt"] = [arguments["prompt"]]
    if isinstance(arguments.get("negative_prompt"), str) and "prompt" in arguments:
        arguments["negative_prompt"] = [arguments["negative_prompt"]] * len(arguments["prompt"])
    return arguments


def _refuse(method: str, /, *args: Any, **kwargs: Any) -> None:
    remedy = _COMPILED_IN[method]
    raise InputError(f"{method} cannot reach the weights, which are compiled into the engines. {remedy}")
