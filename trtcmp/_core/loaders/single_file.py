"""Checkpoints in one file, as ComfyUI and the original trainers save them: which component each tensor is of.

The components that a file lacks come from --pipeline-config. Only a pickle needs torch imported.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from trtcmp._core.loaders.model_files import PICKLES, read_header, refuse_packed
from trtcmp._util.errors import InputError

Classes = Mapping[str, str]  # each component's

_VAE = re.compile(r"(first_stage_model|vae)\.")
_ENCODER = re.compile(
    r"(?:cond_stage_model|conditioner\.embedders\.(?P<place>\d)|text_encoders\.(?P<name>\w+))\."
    r"(?:transformer\.|model\.)?|(?P<own>text_encoder(?:_\d)?)\."
)
_DENOISER = re.compile(r"^(?:model\.)?(?:diffusion_model\.|model\.|net\.|unet\.|transformer\.)?")
_DENOISERS = ("unet", "transformer", "transformer_2")


def keys_of(path: Path) -> list[str]:
    if path.suffix.lower() in PICKLES:
        from trtcmp._core.loaders.tensor_files import read_tensors

        return list(read_tensors(path))
    refuse_packed(path, keys := list(read_header(path)))
    return keys


def named_denoiser(file_name: str, components: Collection[str]) -> str | None:
    """Wan 2.2's two have the same tensors, so its files tell by their names which one they are for."""
    found = re.findall(r"(?<![A-Za-z])(?:(?i:(high|low)[ _-]?noise)|(HIGH|LOW)(?![A-Za-z]))", file_name)
    words = {"".join(each).lower() for each in found}
    if len(words) != 1 or "transformer_2" not in components:
        return None
    return "transformer" if "high" in words else "transformer_2"


def by_component(keys: Collection[str], classes: Classes, denoiser: str | None) -> dict[str, list[str]]:
    """The denoiser, by default the first, gets whatever is not known to be another's."""
    if (denoiser := denoiser or next((name for name in _DENOISERS if name in classes), None)) is None:
        raise InputError("The pipeline of --pipeline-config has no unet or transformer.")
    found: dict[str, list[str]] = {denoiser: []}
    for key in keys:
        found.setdefault(other_component(key, classes)[0] or denoiser, []).append(key)
    return found


def other_component(key: str, classes: Classes) -> tuple[str | None, str]:
    """The VAE or text encoder that a key is of, if the pipeline has it, and the prefix that says so."""
    if found := _VAE.match(key):
        return "vae" if "vae" in classes else None, found[0]
    if not (found := _ENCODER.match(key)):
        return None, ""
    encoders = sorted(name for name in classes if name.startswith("text_encoder"))
    if found["own"]:
        encoders = [name for name in encoders if name == found["own"]]
    elif called := found["name"]:
        encoders = [name for name in encoders if ("CLIP" in classes[name]) == called.startswith("clip")]
        encoders = encoders[-1:] if called == "clip_g" else encoders
    return next(iter(encoders[int(found["place"] or 0) :]), None), found[0]


def prefix_of(keys: Collection[str], classes: Classes) -> str:
    """The known one that most of a component's keys have."""
    own = (key for key in keys if not key.startswith("model_ema."))
    found = Counter(other_component(key, classes)[1] or _DENOISER.findall(key)[0] for key in own)
    return max(found, key=found.__getitem__, default="")


def infer_config(path: Path) -> str:
    """The Hub id of the pipeline that diffusers takes this checkpoint for."""
    from diffusers.loaders import single_file_utils as formats

    from trtcmp._core.loaders.tensor_files import read_shapes

    shapes = read_shapes(path)
    try:
        kind = formats.infer_diffusers_model_type(shapes)
    except (LookupError, UnboundLocalError):  # it has some of a model's marks
        kind = None
    # "v1" is also diffusers' answer for whatever it does not know.
    if kind is None or (kind == "v1" and formats.CHECKPOINT_KEY_NAMES["v1"] not in shapes):
        raise InputError(
            f"Cannot tell which model {path} holds. Give --pipeline-config, the folder or Hub id of a "
            "pipeline with the same architecture."
        )
    return formats.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]["pretrained_model_name_or_path"]
