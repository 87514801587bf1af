"""Sorting the tensors of a single-file checkpoint, as ComfyUI and trainers save one, into components.

The components that the file lacks come from --pipeline-config. Imports no torch until a function needs it.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from trtcmp._core.loaders.model_files import is_pickle, read_header, refuse_packed
from trtcmp._util.errors import InputError

ClassNames = Mapping[str, str]  # by component

# Tensors that only say how to sample. The first two are empty. The others are Playground's latent
# statistics, which its VAE's config has too.
MARKER_KEYS = r"^(v_pred|ztsnr|edm_mean|edm_std)$"

_VAE_PREFIX = re.compile(r"(first_stage_model|vae)\.")
_ENCODER_PREFIX = re.compile(
    r"(?:cond_stage_model|conditioner\.embedders\.(?P<position>\d)|text_encoders\.(?P<comfy_name>\w+))\."
    r"(?:transformer\.|model\.)?|(?P<component>text_encoder(?:_\d)?)\."
)
_DENOISER_PREFIX = re.compile(r"^(?:model\.)?(?:diffusion_model\.|model\.|net\.|unet\.|transformer\.)?")
_DENOISERS = ("unet", "transformer", "transformer_2")


def keys_of(path: Path) -> list[str]:
    """List a checkpoint's keys. Only a pickle needs torch for this."""
    if is_pickle(path):
        from trtcmp._core.loaders.tensor_files import read_tensors

        return list(read_tensors(path))
    refuse_packed(path, keys := list(read_header(path)))
    return keys


def named_denoiser(file_name: str, components: Collection[str]) -> str | None:
    """Tell from a file's name which of Wan 2.2's two denoisers it is for, since their keys are the same."""
    matches = re.findall(r"(?<![A-Za-z])(?:(?i:(high|low)[ _-]?noise)|(HIGH|LOW)(?![A-Za-z]))", file_name)
    words = {"".join(groups).lower() for groups in matches}
    if len(words) != 1 or "transformer_2" not in components:
        return None
    return "transformer" if "high" in words else "transformer_2"


def by_component(keys: Collection[str], classes: ClassNames, denoiser: str | None) -> dict[str, list[str]]:
    """Group the keys by component. `denoiser`, by default the first, gets those that no other one claims."""
    if (denoiser := denoiser or next((name for name in _DENOISERS if name in classes), None)) is None:
        raise InputError("The pipeline of --pipeline-config has no unet or transformer.")
    groups: dict[str, list[str]] = {denoiser: []}
    for key in keys:
        groups.setdefault(vae_or_encoder(key, classes)[0] or denoiser, []).append(key)
    return groups


def vae_or_encoder(key: str, classes: ClassNames) -> tuple[str | None, str]:
    """Return the VAE or text encoder that a key belongs to, and the prefix of the key that says so.

    The component is None if the pipeline lacks it. The prefix is empty if the key has no such prefix.
    """
    if match := _VAE_PREFIX.match(key):
        return "vae" if "vae" in classes else None, match[0]
    if not (match := _ENCODER_PREFIX.match(key)):
        return None, ""
    encoders = sorted(name for name in classes if name.startswith("text_encoder"))
    if match["component"]:
        encoders = [name for name in encoders if name == match["component"]]
    elif comfy_name := match["comfy_name"]:
        encoders = [name for name in encoders if ("CLIP" in classes[name]) == comfy_name.startswith("clip")]
        encoders = encoders[-1:] if comfy_name == "clip_g" else encoders
    return next(iter(encoders[int(match["position"] or 0) :]), None), match[0]


def commonest_prefix(keys: Collection[str]) -> str:
    """Return the known prefix that most of a component's keys have, which may be the empty one."""
    counts = Counter(
        vae_or_encoder(key, {})[1] or _DENOISER_PREFIX.findall(key)[0]
        for key in keys
        if not key.startswith("model_ema.")
    )
    return max(counts, key=counts.__getitem__, default="")


def infer_config(path: Path) -> str:
    """Return the Hub id of the pipeline that diffusers recognizes in this checkpoint."""
    from diffusers.loaders import single_file_utils

    from trtcmp._core.loaders.tensor_files import read_shapes

    shapes = read_shapes(path)
    try:
        model_type = single_file_utils.infer_diffusers_model_type(shapes)
    except (LookupError, UnboundLocalError):  # the file has only some of the keys that identify a model
        model_type = None
    # "v1" is also diffusers' answer for whatever it does not know.
    if model_type is None or (
        model_type == "v1" and single_file_utils.CHECKPOINT_KEY_NAMES["v1"] not in shapes
    ):
        raise InputError(
            f"Cannot tell which model {path} holds. Give --pipeline-config, the folder or Hub id of a "
            "pipeline with the same architecture."
        )
    return single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS[model_type]["pretrained_model_name_or_path"]
