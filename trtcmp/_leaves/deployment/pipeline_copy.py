"""Saving the rest of a bundle's pipeline, as a diffusers folder without the weights that engines replace.

The pipeline is saved as it was loaded, so LoRAs are fused and a single file or a ControlNet is a component.
"""

from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from trtcmp._bundle.bundle import Bundle, packed_source
from trtcmp._core.loaders.inventory import controlnet_folder
from trtcmp._core.loaders.loading import load_pipeline, no_progress_bars
from trtcmp._core.loaders.model_files import CONFIG, require_present
from trtcmp._core.loaders.source import source_for
from trtcmp._core.pipelines.components import PipelineComponent
from trtcmp._core.pipelines.conditioning import controlnets
from trtcmp._core.pipelines.ip_adapter import processors
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.console import say
from trtcmp._util.errors import InputError
from trtcmp._util.files import copy_file

_REMEDY = "Pack with --no-self-contained, and ship the model beside the bundle."


def save_host_pipeline(bundle: Bundle, model: Any, folder: Path) -> None:
    """Save the pipeline into `folder`, and check that it loads from there.

    `model` overrides the bundle's source. A pipeline object is left as it was.
    """
    source = source_for(bundle, model)
    components = [PipelineComponent(name) for name in bundle.manifest.recorded]
    saved = packed_source(folder, source)
    if model is None or isinstance(model, str | Path):
        say(f"Saving the other components of {source.model}")
        loadable = source.with_(controlnets={}) if len(source.controlnets) > 1 else source
        model = load_pipeline(loadable, torch.float32, components)
        _narrow_weights(model)
    elif controlnets(model) > 1 or any(processors(component.module(model)) for component in components):
        raise InputError(f"diffusers cannot save a loaded IP-Adapter, or several ControlNets. {_REMEDY}")
    _save(model, [component for component in components if hasattr(model, component.attribute)], folder)
    del model
    if source.ip_adapter and saved.ip_adapter:
        copy_file(require_present(source.ip_adapter, "--ip-adapter"), Path(str(saved.ip_adapter.model)))
    for name, copy in saved.controlnets.items():
        copy_file(controlnet_folder(source.controlnets[name]) / CONFIG, Path(str(copy.model), CONFIG))
    try:
        load_pipeline(
            saved, torch.bfloat16, components
        )  # better to fail here than on the machine that serves
    except InputError as error:
        raise InputError(f"The saved pipeline does not load on its own. {error} {_REMEDY}") from None


def _save(pipeline: Pipeline, components: list[PipelineComponent], folder: Path) -> None:
    """Save the pipeline, with only the configs of the networks that engines replace entirely."""
    if not isinstance(pipeline, diffusers.DiffusionPipeline):
        raise InputError(f"A {type(pipeline).__name__} cannot be saved as a diffusers pipeline. {_REMEDY}")
    for member in (pipeline, *pipeline.components.values()):
        # The second is where diffusers imports remote code to.
        if type(member).__module__.partition(".")[0] in ("__main__", "diffusers_modules"):
            raise InputError(f"{type(member).__name__} is custom code, which no bundle carries. {_REMEDY}")
    with ExitStack() as stack, no_progress_bars():
        for module in (
            component.module(pipeline) for component in components if component.method == "forward"
        ):
            stack.enter_context(replaced(module, "save_pretrained", partial(_save_config, module)))
        for member in pipeline.components.values():
            if isinstance(member, transformers.PreTrainedModel):  # saving one writes to its config
                stack.enter_context(replaced(member, "config", deepcopy(member.config)))
        pipeline.save_pretrained(folder, safe_serialization=True)


def _save_config(module: "diffusers.ConfigMixin | transformers.PreTrainedModel", folder: str) -> None:
    if isinstance(module, diffusers.ConfigMixin):
        module.save_config(folder)
    else:
        module.config.save_pretrained(folder)


def _narrow_weights(pipeline: Pipeline) -> None:
    """Store in 16 bits each weight that loses nothing by it, which is every one that came in 16 bits."""
    modules = [member for member in pipeline.components.values() if isinstance(member, torch.nn.Module)]
    for weight in (weight for module in modules for weight in module.parameters()):
        if weight.is_meta or weight.dtype != torch.float32:
            continue
        for dtype in (torch.float16, torch.bfloat16):
            if torch.equal((narrow := weight.data.to(dtype)).float(), weight.data):
                weight.data = narrow
                break
