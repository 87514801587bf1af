"""The pipeline that `trtcmp.load` returns: diffusers' own class, whose calls run on engines."""

import atexit
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from typing import Any
from weakref import WeakSet

import diffusers
import torch

from trtcmp._config.sampling import PER_PROMPT, Sampling, overridden_steps
from trtcmp._core.pipelines.call_checks import checked_call
from trtcmp._core.pipelines.calls import split_result
from trtcmp._core.pipelines.eight_bit import rounding_on_device
from trtcmp._core.pipelines.embeddings import is_text_encoder
from trtcmp._core.pipelines.family import Arguments, family_of
from trtcmp._core.pipelines.generation import (
    check_accepted,
    configured,
    dtypes_restored_on_failure,
    fp32_noise,
    parameters,
    sampling_arguments,
)
from trtcmp._core.pipelines.model import Model
from trtcmp._core.pipelines.patching import intercepted_calls, replaced, wrapped
from trtcmp._core.pipelines.protocol import Pipeline, modules_of
from trtcmp._core.pipelines.truncation import call_truncations, warn_of_truncations
from trtcmp._leaves.deployment.changes import NO_EMBEDDINGS, NO_FREEU, ComponentWatch, EncoderWatch
from trtcmp._leaves.deployment.lora_methods import METHODS, LoraMethods
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.engine import Tensors
from trtcmp._runtime.fault_watch import FaultWatch
from trtcmp._runtime.host_pipeline import host_pipeline
from trtcmp._runtime.patch_forward import patch_forward
from trtcmp._runtime.runner import open_runner
from trtcmp._runtime.steps import EngineCall, Step, hooked, run_on_engine
from trtcmp._util.errors import InputError, StageError

# `ComponentWatch` finds any change at the next call. These methods are refused at once, because they would
# crash on a weightless module, or leave it in a state that is hard to undo.
_REMEDIES = {
    "load_lora_weights": "Build a bundle with --lora, or with --swap-lora.",
    "fuse_lora": "Build a bundle with --lora. With --swap-lora, an adapter is fused as it is loaded.",
    "enable_freeu": f"Leave it out: {NO_FREEU}",
    "load_ip_adapter": "Build a bundle with --ip-adapter.",
    "unload_ip_adapter": "Call set_ip_adapter_scale(0), or build a bundle with no --ip-adapter.",
    "save_pretrained": "Copy the bundle with `trtcmp pack`.",
}

# Engines have one set of buffers, and a call patches torch.randn, so calls take turns in the whole process.
_turn = threading.RLock()
_open: "WeakSet[Loaded]" = WeakSet()


class Loaded:
    """Keeps a pipeline on a variant's engines until it is closed. Users reach it as `pipeline.trtcmp`."""

    def __init__(self, run_config: RunConfig, pipeline: Pipeline) -> None:
        self.variant, self.runtime, self.files = run_config.name, run_config.runtime, run_config.files()
        self._defaults, self._overruled = _defaults(pipeline, run_config.sampling)
        with ExitStack() as stack:
            runner = self._runner = stack.enter_context(open_runner(run_config, pipeline))
            stack.enter_context(configured(pipeline, run_config.sampling))
            stack.enter_context(patch_forward(pipeline, runner.engines, self._call_from_outside))
            self._watches = {
                name: stack.enter_context(closing(ComponentWatch(pipeline, name))) for name in runner.engines
            }
            assert runner.embeddings is not None
            self._encoders = stack.enter_context(
                closing(EncoderWatch(pipeline, runner.embeddings, runner.engines))
            )
            stack.enter_context(intercepted_calls(pipeline, self._call))
            stack.enter_context(wrapped(pipeline, "to", self._to))
            remedies = dict(_REMEDIES)
            if any(map(is_text_encoder, runner.engines)):
                remedies["load_textual_inversion"] = NO_EMBEDDINGS
            for method in filter(partial(hasattr, pipeline), remedies):
                stack.enter_context(replaced(pipeline, method, partial(_refuse, method, remedies[method])))
            if runner.adapters:
                loras = LoraMethods(runner.adapters, list(modules_of(pipeline)), _turn)
                for method in METHODS:
                    stack.enter_context(replaced(pipeline, method, getattr(loras, method)))
            stack.enter_context(replaced(pipeline, "trtcmp", self))
            self._stack = stack.pop_all()

    @property
    def loop_reason(self) -> str | None:
        """Why calls take the pipeline's own loop. None if they are fused."""
        return self._runner.loops.reason

    @property
    def unskipped_reason(self) -> str | None:
        """Why the last call computed every step, though the variant skips some. None if it did not."""
        return self._runner.fallback.reason

    def close(self) -> None:
        """Free the engines now, rather than when the pipeline is collected."""
        with _turn:
            self._stack.close()
            _open.discard(self)

    def _call(self, passed: Arguments, proceed: Callable[..., Any]) -> Any:
        """Answer a call of the pipeline, unless the engines would not compute what its modules would."""
        pipeline, faults = self._runner.pipeline, FaultWatch()
        completed = _completed(self._defaults, self._overruled, passed)
        with _turn:
            self._check_unchanged()
            self._encoders.update()
            with (
                checked_call(pipeline, completed, self._defaults) as arguments,
                fp32_noise(),
                rounding_on_device(pipeline),
                dtypes_restored_on_failure(pipeline),
                hooked(pipeline, faults),
                self._watching_vae(faults),
            ):
                warn_of_truncations(call_truncations(pipeline, arguments))
                result = self._runner.call(arguments, proceed)
            self._check_unchanged()  # a callback may have changed something between two steps
        if fault := faults.fault():
            raise self._failure(fault)
        return result

    def _call_from_outside(self, call: EngineCall) -> Tensors:
        """Run an engine for `encode_prompt`, or for a pipeline that `from_pipe` made of this one.

        Nothing shows where such a pipeline's call starts or ends, so every call of an engine is checked.
        """
        runner = self._runner
        with _turn:
            self._watches[call.component].check()
            if runner.adapters:
                runner.adapters.repair()
            clipping = runner.clipping
            outputs = clipping.around_call(Step(), call, run_on_engine) if clipping else run_on_engine(call)
        if not all(tensor.isfinite().all() for tensor in outputs.values()):
            raise self._failure(f"NaN or infinity in {call.component}'s output")
        return outputs

    def _check_unchanged(self) -> None:
        for watch in self._watches.values():
            watch.check_in(self._runner.pipeline)

    def _watching_vae(self, faults: FaultWatch) -> AbstractContextManager[None]:
        """Watch a VAE that runs in PyTorch too, since diffusers would turn its NaN into a black image."""

        def decode(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
            result = original(*args, **kwargs)
            faults.add_outputs("vae", split_result(result)[0])
            return result

        vae = getattr(self._runner.pipeline, "vae", None)
        in_pytorch = hasattr(vae, "decode") and "vae_decoder" not in self._runner.engines
        return wrapped(vae, "decode", decode) if in_pytorch else nullcontext()

    def _failure(self, fault: str) -> StageError:
        return StageError(f"{self.variant} gave {fault}. Find the layer with `trtcmp compare --layers`.")

    def _to(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _turn:
            self._runner.loops.clear()  # they hold tensors of the old type and device
            return original(*args, **kwargs)


@atexit.register
def _close_all() -> None:
    """Close the engines at exit, while torch and TensorRT can still be called."""
    for loaded in list(_open):
        loaded._stack.close()


def load_on_engines(run_config: RunConfig) -> Any:
    """Return the variant's diffusers pipeline, with its calls running on the engines."""
    if isinstance(run_config.model, Model):
        raise InputError(
            "A trtcmp.Model is no diffusers pipeline. Sample it with trtcmp.generate(model=...)."
        )
    if getattr(run_config.model, "trtcmp", None) in _open:
        raise InputError("That pipeline is on engines already. Call its .trtcmp.close() first.")
    pipeline = host_pipeline(run_config, [run_config])
    if not isinstance(pipeline, diffusers.DiffusionPipeline):
        raise InputError(
            f"model is a {type(run_config.model).__name__}, but must be a path, a Hub id or a pipeline."
        )
    _open.add(Loaded(run_config, pipeline))
    return pipeline


def _defaults(pipeline: Pipeline, sampling: Sampling) -> tuple[Arguments, dict[str, set[str]]]:
    """Turn the sampling into default arguments. Also return, by argument, the defaults that it overrules.

    For example, a call that passes `true_cfg_scale` to Qwen-Image overrules the default `guidance_scale`.
    Input images have no defaults, since each call brings its own.
    """
    (plain, extra), accepted = sampling_arguments(sampling), parameters(pipeline)
    if sampling.negative_prompt is not None:
        plain["negative_prompt"] = sampling.negative_prompt
    if sampling.latents:  # a pipeline with no `latents` gets them in place of seeded noise
        plain["generator"] = torch.default_generator
    per_prompt = sampling.samples_per_prompt
    counts = dict.fromkeys(PER_PROMPT, per_prompt) | {"batch_size": max(sampling.batch_size, per_prompt)}
    defaults = plain | {name: count for name, count in counts.items() if name in accepted} | extra
    with family_of(pipeline).calling(pipeline, dict(defaults)) as mapped:
        unused = ({"height", "width", "fps"} & mapped.keys()) - {*accepted, *extra}  # a picture sets the size
        check_accepted(pipeline, sampling, [name for name in mapped if name not in unused])
        renamed = dict.fromkeys(mapped.keys() - defaults.keys(), defaults.keys() - mapped.keys())
    defaults = {name: value for name, value in defaults.items() if name not in unused}
    return defaults, renamed | {"negative_prompt_embeds": {"negative_prompt"}}


def _completed(defaults: Arguments, overruled: dict[str, set[str]], passed: Arguments) -> Arguments:
    """Fill in a call's defaults, and make its prompts lists, as they are in a comparison.

    An argument that is None gets its default, except that a prompt or a negative prompt is then left out.
    """
    dropped = {name for key, names in overruled.items() if passed.get(key) is not None for name in names}
    dropped |= overridden_steps(defaults, passed)
    arguments = {name: value for name, value in defaults.items() if name not in dropped}
    for name, value in passed.items():
        if value is None and name in ("prompt", "negative_prompt"):
            arguments.pop(name, None)
        elif value is not None or name not in arguments:
            arguments[name] = value
    if isinstance(arguments.get("prompt"), str):
        arguments["prompt"] = [arguments["prompt"]]
    if isinstance(arguments.get("negative_prompt"), str) and "prompt" in arguments:
        arguments["negative_prompt"] = [arguments["negative_prompt"]] * len(arguments["prompt"])
    return arguments


def _refuse(method: str, remedy: str, /, *args: object, **kwargs: object) -> None:
    raise InputError(f"{method} cannot reach the weights, which are compiled into the engines. {remedy}")
