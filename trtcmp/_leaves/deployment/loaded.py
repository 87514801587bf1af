"""The pipeline that `trtcmp.load` returns: diffusers' own class, whose calls run on engines."""

import atexit
import json
import math
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from threading import RLock
from typing import Any
from weakref import WeakSet

import diffusers
import torch
from safetensors.torch import save_file

from trtcmp._config.sampling import PER_PROMPT, Sampling
from trtcmp._core.loaders.hub import hub_errors, local_path
from trtcmp._core.loaders.lora_files import find_loras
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
from trtcmp._leaves.lora_swap import Adapters, Weighted
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.fault_watch import FaultWatch
from trtcmp._runtime.host_pipeline import host_pipeline
from trtcmp._runtime.patch_forward import patch_forward
from trtcmp._runtime.runner import open_runner
from trtcmp._runtime.steps import hooked
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, suggest

METHODS = (
    "load_lora_weights",
    "set_adapters",
    "delete_adapters",
    "unload_lora_weights",
    "disable_lora",
    "enable_lora",
    "get_active_adapters",
    "get_list_adapters",
)
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")

Strength = float | Mapping[str, float | None] | None  # for all components, or by component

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


@dataclass
class LoraMethods:
    _adapters: Adapters
    _components: Sequence[str]
    _turn: RLock  # so that no weight changes under another thread's call
    _loaded: dict[str, list[Weighted]] = field(default_factory=dict)
    _strengths: dict[str, Strength] = field(default_factory=dict)
    _active: dict[str, Sequence[str]] = field(default_factory=dict)  # by component
    _enabled: bool = True

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: Any,
        adapter_name: str | None = None,
        hotswap: bool = False,
        **options: Any,
    ) -> None:
        """As in diffusers, a new adapter becomes the only active one in the components that it changes.

        One that is hot-swapped takes the old one's place, but not its strength.
        """
        with self._turn:
            unused = (f"default_{number}" for number in count(len(self._loaded)))
            name = adapter_name or next(each for each in unused if each not in self._loaded)
            if hotswap != (name in self._loaded):
                state = "is not loaded, so it cannot be hot-swapped" if hotswap else "is loaded already"
                raise InputError(f"The adapter {name!r} {state}. Give another adapter_name.")
            layers = self._read(pretrained_model_name_or_path_or_dict, options)
            own = {} if hotswap else {change.component: [name] for change, _ in layers}
            self._become(self._loaded | {name: layers}, self._active | own, {name: 1.0})

    def set_adapters(
        self, adapter_names: str | Sequence[str], adapter_weights: Strength | Sequence[Strength] = None
    ) -> None:
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        given: Any = adapter_weights
        strengths = given if isinstance(given, list | tuple) else [given] * len(names)
        if len(strengths) != len(names):
            raise InputError(f"There are {len(names)} adapter_names, and {len(strengths)} adapter_weights.")
        for strength in strengths:
            self._check_strength(strength)
        with self._turn:
            active = dict.fromkeys(self._components, self._known(names))
            self._become(self._loaded, active, dict(zip(names, strengths, strict=True)))

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        with self._turn:
            gone = self._known([adapter_names] if isinstance(adapter_names, str) else adapter_names)
            self._become(
                {name: each for name, each in self._loaded.items() if name not in gone}, self._active
            )

    def unload_lora_weights(self) -> None:
        with self._turn:
            self._become({}, {}, enabled=True)

    def disable_lora(self) -> None:
        with self._turn:
            self._become(self._loaded, self._active, enabled=False)

    def enable_lora(self) -> None:
        with self._turn:
            self._become(self._loaded, self._active, enabled=True)

    def get_active_adapters(self) -> list[str]:
        return list(dict.fromkeys(name for names in self._active.values() for name in names))

    def get_list_adapters(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, layers in self._loaded.items():
            for component in dict.fromkeys(change.component for change, _ in layers):
                found.setdefault(component, []).append(name)
        return found

    def _become(
        self,
        loaded: dict[str, list[Weighted]],
        active: dict[str, Sequence[str]],
        changed: Mapping[str, Strength] | None = None,
        enabled: bool | None = None,
    ) -> None:
        """Nothing changes if the weights are refused."""
        enabled = self._enabled if enabled is None else enabled
        active = {part: [name for name in names if name in loaded] for part, names in active.items()}
        strengths = {n: each for n, each in (self._strengths | dict(changed or {})).items() if n in loaded}
        layers = [
            (change, scale * _of_component(strengths.get(name), change.component))
            for name, own in loaded.items()
            for change, scale in own
            if name in active.get(change.component, ())
        ]
        self._adapters.merge(layers if enabled else ())
        self._loaded, self._active, self._strengths, self._enabled = loaded, active, strengths, enabled

    def _known(self, names: Sequence[str]) -> Sequence[str]:
        for name in (name for name in names if name not in self._loaded):
            hint = suggest(name, self._loaded) if self._loaded else "None is."
            raise InputError(f"The adapter {name!r} is not loaded. {hint}")
        return names

    def _check_strength(self, strength: Strength) -> None:
        by_component = strength if isinstance(strength, Mapping) else {self._components[0]: strength}
        for component, value in by_component.items():
            if component not in self._components:
                raise InputError(
                    f"adapter_weights names {component!r}. {suggest(component, self._components)}"
                )
            if isinstance(value, Mapping) or not math.isfinite(1 if value is None else value):
                raise InputError(
                    f"adapter_weights has {value!r:.80}. Give a number, or one for each component."
                )

    def _read(self, source: Any, options: dict[str, Any]) -> list[Weighted]:
        hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
        inside = "/".join(filter(None, (options.pop(name, None) for name in ("subfolder", "weight_name"))))
        metadata, into_second = options.pop("metadata", None), options.pop("load_into_transformer_2", False)
        allow_pickle = options.pop("use_safetensors", None) is False
        if unknown := options.keys() - {"low_cpu_mem_usage"}:
            raise InputError(f"load_lora_weights does not take {min(unknown)} on engines. Leave it out.")
        with tempfile.TemporaryDirectory() as folder:
            if isinstance(source, Mapping):
                tensors = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in source.items()}
                header = {"lora_adapter_metadata": json.dumps(metadata or {}, default=list)}
                save_file(tensors, source := Path(folder, "dict.safetensors"), header)
            elif (path := local_path(source)) is not None:
                source = path / inside if path.is_dir() else path
            elif inside or hub:
                source = _download(source, inside, hub)
            loras = find_loras([(source, 1.0)], self._components, allow_pickle)
            return self._adapters.read(
                each.with_(into=("transformer_2",)) if into_second else each for each in loras
            )


def _download(repo: str, inside: str, options: dict[str, Any]) -> Path:
    from huggingface_hub import snapshot_download

    wanted = [inside, f"{inside}/*"] if inside else ["*.safetensors"]
    with hub_errors(repo):
        return Path(snapshot_download(repo, allow_patterns=[*wanted, "*.json"], **options), inside)


def _of_component(strength: Strength, component: str) -> float:
    own = strength.get(component) if isinstance(strength, Mapping) else strength
    return 1.0 if own is None else float(own)


class Loaded:
    """`pipeline.trtcmp`: what the pipeline runs on."""

    def __init__(self, spec: RunConfig, pipeline: Pipeline) -> None:
        self.variant, self.runtime, self.files = spec.name, spec.runtime, spec.files()
        self._defaults, self._overruled = _defaults(pipeline, spec.sampling)
        with ExitStack() as stack:
            self._runner = stack.enter_context(open_runner(spec, pipeline))
            stack.enter_context(configured(pipeline, spec.sampling))
            # Between calls too, for encode_prompt and for the pipelines that from_pipe makes of this one.
            stack.enter_context(patch_forward(pipeline, self._runner.engines))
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
            hooked(pipeline, watch),
        ):
            result = self._runner.call(arguments, proceed)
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


def load_on_engines(spec: RunConfig) -> Any:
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


def _defaults(pipeline: Pipeline, sampling: Sampling) -> tuple[Arguments, dict[str, set[str]]]:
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
