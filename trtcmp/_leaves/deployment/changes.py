"""Finding the changes to a loaded pipeline that its engines cannot follow.

An engine computes what its module did when it was built, whatever happens to that module later. So each call
compares the module with what it was when it was loaded. That reads no tensor's values.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from operator import is_
from types import MethodType
from typing import Any

import torch

from trtcmp._core.pipelines.components import PipelineComponent
from trtcmp._core.pipelines.embeddings import EmbeddingCache, text_encoders
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError

NO_FREEU = "FreeU cannot be built into an engine either, since its Fourier transform cannot be exported."
NO_EMBEDDINGS = (
    "For textual inversion, build a bundle whose --components leave out the text encoders, so that they run "
    "in PyTorch."
)
_BUILD_IT = "To use it, make the change on a stock pipeline, and give that to trtcmp.build."

# The attributes that set how PyTorch computes a result, but not which result.
_HARMLESS = {
    "training",
    "gradient_checkpointing",
    "fused_projections",
    "original_attn_processors",
    "slice_size",
    "attention_op",
    "use_slicing",
}
# The words that set diffusers' attention processors apart from others with the same result.
_SAME_RESULT = re.compile("Fused|Sliced|XFormers|2_0")
_FUSED_PROJECTIONS = {"to_qkv", "to_kv", "to_added_qkv", "to_added_kv"}  # copies of other layers' weights
_VAE_ENCODER = {"encoder", "quant_conv"}  # these run in PyTorch even if the decoder is an engine
_STATELESS_PACKAGES = ("torch", "transformers", "accelerate", "trtcmp")
_FREEU_SETTINGS = {"s1", "s2", "b1", "b2"}

# What a module computes with: a value for each submodule's path, kind of thing, and name.
_Description = dict[tuple[str, str, str], object]


class _WatchedParameter(torch.nn.Parameter):
    """A parameter whose version counter also counts the edits through `.data`, which torch's leaves out."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # A new dtype, device or layout is the work of `Module.to`, which keeps the values.
        converted = (value.dtype, value.device, value.stride()) != (self.dtype, self.device, self.stride())
        if not converted and value.untyped_storage() is not self.untyped_storage():
            torch.autograd.graph.increment_version(self)
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


class ComponentWatch:
    """Refuses a call if a component that runs on an engine is no longer what it was. Close it after use."""

    def __init__(self, pipeline: Pipeline, name: str) -> None:
        self._component = PipelineComponent(name)
        self._module: Any = self._component.module(pipeline)
        parts = dict(self._parts())
        self._tensors = {
            f"{path}.{key}".lstrip("."): tensor
            for path, part in parts.items()
            for key, tensor in (part._parameters | part._buffers).items()
            if tensor is not None and not tensor.is_inference()
        }
        self._set_class(torch.nn.Parameter, _WatchedParameter)
        self._versions = [tensor._version for tensor in self._tensors.values()]
        self._description = self._describe()
        is_encoder = self._component.role == "text_encoder"
        self._tokenizer = (
            getattr(pipeline, name.replace("text_encoder", "tokenizer"), None) if is_encoder else None
        )
        self._token_count = self._count_tokens()
        self._remember_members()
        self._first_members = self._members  # kept alive, so that no new object takes one of their ids

    def close(self) -> None:
        self._set_class(_WatchedParameter, torch.nn.Parameter)

    def check_in(self, pipeline: Pipeline) -> None:
        """Check the module, and that it is still this pipeline's."""
        if self._component.module(pipeline) is not self._module:
            attribute = self._component.attribute
            raise InputError(
                f"pipeline.{attribute} has been replaced, but its engine computes the old {attribute}. Put "
                f"that back. To use other weights, give a stock pipeline with the new {attribute} to "
                "trtcmp.build. An engine needs no torch.compile."
            )
        self.check()

    def check(self) -> None:
        """Refuse any change to the module that would change its result."""
        if self._count_tokens() != self._token_count:
            raise self._refusal("its tokenizer has new tokens, which have no embeddings there", NO_EMBEDDINGS)
        members = self._current_members()
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            before, now = self._description, self._describe()
            changed = [key for key in now | before if now.get(key) != before.get(key)]
            if hasattr(self._module, "_hf_hook"):  # accelerate wraps the method, but only to move tensors
                changed = [key for key in changed if key != ("", "setting", "forward")]
            if changed:
                raise self._refusal(*self._explain(changed))
            self._remember_members()
        for (name, tensor), version in zip(self._tensors.items(), self._versions, strict=True):
            if tensor._version != version:
                raise self._refusal(
                    f"its weights were changed, starting with {name}",
                    f"Load the bundle again to go on without the change. {_BUILD_IT}",
                )

    def _remember_members(self) -> None:
        """Note every object that the submodules hold. Comparing those is far quicker than `_describe`."""
        self._submodules = [part for _, part in self._parts()]
        self._classes = {type(part) for part in self._submodules}
        self._dicts: list[Mapping[Any, object]] = []
        for part in self._submodules:
            hooks = getattr(vars(part).get("_diffusers_hook"), "hooks", {})
            processor = getattr(vars(part).get("processor"), "__dict__", {})
            tables = part._modules, part._parameters, part._forward_hooks, part._forward_pre_hooks
            self._dicts += [vars(part), *tables, hooks, processor]
        self._members = self._current_members()

    def _current_members(self) -> list[object]:
        values = chain.from_iterable(table.values() for table in self._dicts)
        return [*map(type, self._submodules), *(kind.forward for kind in self._classes), *values]

    def _parts(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """Yield the submodules that the engine stands for, with their paths."""
        for path, part in self._module.named_modules():
            names = path.split(".")
            in_pytorch = self._component.role == "vae_decoder" and names[0] in _VAE_ENCODER
            if not in_pytorch and _FUSED_PROJECTIONS.isdisjoint(names):
                yield path, part

    def _describe(self) -> _Description:
        description: _Description = {}
        for path, part in self._parts():
            description[path, "layer", ""] = part, type(part), type(part).forward
            description |= {(path, "weight", name): id(tensor) for name, tensor in part._parameters.items()}
            description |= {(path, "setting", name): value for name, value in _settings(part).items()}
            for hook in getattr(vars(part).get("_diffusers_hook"), "hooks", {}).values():
                description[path, "hook", type(hook).__module__.rpartition(".")[2]] = hook
            if path:  # the hooks of the module itself run around the engine, and so have their effect
                for hook in chain(part._forward_pre_hooks.values(), part._forward_hooks.values()):
                    if not str(getattr(hook, "__module__", "")).startswith("trtcmp."):  # those of offloading
                        description[path, "hook", getattr(hook, "__name__", type(hook).__name__)] = hook
        return description

    def _explain(self, changed: list[tuple[str, str, str]]) -> tuple[str, str]:
        """Return what the user did, as far as the differences show it, and the remedy."""
        attribute = self._component.attribute
        hooks = [(path, name) for path, kind, name in changed if kind == "hook"]
        if any(name == "peft_config" or ".lora_" in path for path, _, name in changed):
            return "a LoRA adapter was loaded into its module", (
                "Call unload_lora_weights() where you loaded it. With a bundle built with --swap-lora, load "
                "it on the pipeline that trtcmp.load returned, and those from from_pipe get it too."
            )
        if getattr(self._module, "is_cache_enabled", False) or any("cache" in name for _, name in hooks):
            return "a step cache was enabled", (
                f"Call pipeline.{attribute}.disable_cache(). To skip steps on engines, use `trtcmp tune "
                "--computed-steps`."
            )
        if any(name in _FREEU_SETTINGS for _, _, name in changed):
            return "FreeU was enabled or changed", f"Call disable_freeu(). {NO_FREEU}"
        if hooks:
            return f"the hook {hooks[0][1]} on {hooks[0][0] or attribute} would never run", (
                f"Remove it. A forward hook on pipeline.{attribute} itself does run, and "
                "`trtcmp compare --layers` shows what single layers compute."
            )
        if paths := [path for path, _, name in changed if "processor" in (name, path.rpartition(".")[2])]:
            return (
                f"the attention processor of {paths[0]} was changed",
                f"Set the old ones again. {_BUILD_IT}",
            )
        path, kind, name = changed[0]
        embeddings = {path for path, part in self._parts() if isinstance(part, torch.nn.Embedding)}
        if self._tokenizer is not None and embeddings.issuperset(path for path, _, _ in changed):
            return f"its embeddings in {path} were changed", f"Load the bundle again. {NO_EMBEDDINGS}"
        if (path, name) == ("", "use_tiling"):
            return "tiling was switched on or off", "Switch it back, or build with no VAE engine."
        kind = "method" if name in ("forward", "decode") else kind
        place = f"{path}.{name}".strip(".") or attribute
        return f"the {kind} {place} was changed", f"Undo that, or load the bundle again. {_BUILD_IT}"

    def _refusal(self, change: str, remedy: str) -> InputError:
        attribute = self._component.attribute
        return InputError(
            f"The {attribute} runs on an engine, which cannot follow a change: {change}. {remedy}"
        )

    def _count_tokens(self) -> int:
        return len(self._tokenizer) if hasattr(self._tokenizer, "__len__") else 0  # type: ignore[arg-type]

    def _set_class(self, old: type, new: type) -> None:
        for tensor in self._tensors.values():
            if type(tensor) is old:
                tensor.__class__ = new


class EncoderWatch:
    """Keeps the cached embeddings true to the text encoders that run in PyTorch, which a user may change."""

    def __init__(self, pipeline: Pipeline, cache: EmbeddingCache, engines: Collection[str]) -> None:
        self._pipeline, self._cache, self._engines = pipeline, cache, engines
        self._watches: dict[str, ComponentWatch] = {}

    def update(self) -> None:
        """Drop the results of each encoder that has changed since the last call."""
        for name, module in text_encoders(self._pipeline).items():
            if name not in self._engines and not self._is_unchanged(name):
                self._cache.drop(name)
                self._watches[name] = ComponentWatch(self._pipeline, name)
                (self._cache.bypassed.add if _has_hidden_state(module) else self._cache.bypassed.discard)(
                    name
                )

    def close(self) -> None:
        for watch in self._watches.values():
            watch.close()

    def _is_unchanged(self, name: str) -> bool:
        if watch := self._watches.get(name):
            with suppress(InputError):
                watch.check_in(self._pipeline)
                return True
            watch.close()
        return False


def _has_hidden_state(module: torch.nn.Module) -> bool:
    """Tell whether a module's result can change unseen, through PEFT's scales or a user's own code."""
    parts = list(module.modules())
    hooks = [hook for part in parts[1:] for hook in (part._forward_pre_hooks | part._forward_hooks).values()]
    code = [*hooks, *(vars(part).get("forward", type(part)) for part in parts)]
    return any(str(getattr(item, "__module__", "")).split(".")[0] not in _STATELESS_PACKAGES for item in code)


def _settings(owner: object) -> dict[str, object]:
    """Return the public attributes of a module or an attention processor that may change its result."""
    settings: dict[str, object] = {}
    for name, value in vars(owner).items():
        if name[0] == "_" or name in _HARMLESS or (name == "scale" and hasattr(owner, "to_k_ip")):
            continue  # an IP-Adapter's scale is an input of the engine
        if name == "processor":
            kind = type(value)
            stock = kind.__module__.startswith("diffusers.")
            settings[name] = _SAME_RESULT.sub("", kind.__name__) if stock else kind, _settings(value)
        elif isinstance(value, MethodType) and value.__func__ is getattr(type(owner), name, None):
            continue  # the class's own method, which a hook leaves behind when it is removed
        elif isinstance(value, int | float | str) or callable(value):
            settings[name] = value
        elif isinstance(value, list | tuple | dict):
            settings[name] = repr(value)
    return settings
