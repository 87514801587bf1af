"""Refuses a user's own pipeline if it has been modified in a way that a graph cannot hold.

What a component's layers compute is traced, whatever their attention processors and hooks. What lies around
the component, or lasts from one call to the next, is not.
"""

from collections.abc import Callable

import torch

from trtcmp._core.pipelines.calls import Call, split_result
from trtcmp._core.pipelines.components import PipelineComponent, run_call
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError


def refuse_modifications(pipeline: Pipeline, component: PipelineComponent) -> None:
    """Refuse a component with a step cache, diffusers' hooks, FreeU, or a wrapper around its call."""
    name, module = component.attribute, component.module(pipeline)
    if hasattr(module, "_orig_mod"):
        raise InputError(f"The {name} is wrapped by torch.compile. Build the pipeline before you compile it.")
    if getattr(module, "is_cache_enabled", False):
        raise InputError(
            f"The {name} has a step cache, {type(module._cache_config).__name__}, and an engine keeps "
            f"nothing between calls. Call {name}.disable_cache() first. `trtcmp tune` can skip steps instead."
        )
    for layer in module.modules():
        if hooks := getattr(getattr(layer, "_diffusers_hook", None), "hooks", None):
            raise InputError(
                f"The {name} has diffusers' hook {', '.join(hooks)}, which an engine cannot run. Build the "
                "pipeline before you add a step cache, layerwise casting, group offloading or another hook."
            )
        if all(getattr(layer, factor, None) for factor in ("s1", "s2", "b1", "b2")):
            raise InputError(
                f"The {name} has FreeU enabled, and TensorRT has no Fourier transform for it. "
                "Call disable_freeu() first."
            )
    method = vars(module).get(component.method)
    original = getattr(type(module), component.method)
    offloaded = hasattr(module, "_hf_hook")  # accelerate's wrapper only moves the weights
    if method and not offloaded and getattr(method, "__func__", None) is not original:
        raise InputError(
            f"{name}.{component.method} has been replaced by {_name_of(method)}, as step caches and "
            f"trtcmp.load do, but the engine would be made from {original.__qualname__}. Undo that first."
        )


def refuse_altering_hooks(pipeline: Pipeline, component: PipelineComponent, call: Callable[[], Call]) -> None:
    """Refuse hooks on a component itself that change its inputs or outputs. Those that only watch may stay.

    `call` makes a real call of the component, and is used only if there are hooks.
    """
    module = component.module(pipeline)
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if not hooks or component.method != "forward":
        return
    recorded = call()
    plain, hooked = (
        split_result(run_call(pipeline, component, recorded, forward))[0]
        for forward in (module.forward, module)
    )
    if plain.keys() != hooked.keys() or not all(torch.allclose(plain[key], hooked[key]) for key in plain):
        raise InputError(
            f"A forward hook on the {component.attribute} ({', '.join(map(_name_of, hooks))}) changes its "
            "result, and would be applied both inside the engine and around it. Remove the hook first."
        )


def _name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__name__)
