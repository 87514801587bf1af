"""FP8 weights with scales, in each of ComfyUI's spellings. A weight is its code times its scale."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from trtcmp._core.loaders.key_maps import Tensors
from trtcmp._core.loaders.model_files import PICKLES, PLAIN_REMEDY, read_header, read_metadata
from trtcmp._util.errors import InputError, some

_SCALE = re.compile(r"(.+)\.(weight_scale|scale_weight)")
# Scales of activations, which a reference does not round; and marks of the format.
_BESIDE = re.compile(r"(.+)\.(?:input_scale|scale_input|comfy_quant)")
_MARKER = re.compile(r"(.+\.)?scaled_fp8")
_FORMATS = ("float8_e4m3fn", "float8_e5m2")
_MAX_NOTE_BYTES = 1 << 16
_FULL_RANGE = 200  # a scale brings a weight's largest code to 448, or if it is a power of two, to half that
_SAMPLED = 16


def is_fp8(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def refuse_other_formats(path: Path) -> None:
    """Those that ComfyUI names in the header, or in a small tensor beside each layer."""
    if path.suffix.lower() in PICKLES:
        return
    try:
        layers = json.loads(read_metadata(path).get("_quantization_metadata", "{}")).get("layers", {})
        with path.open("rb") as file:
            for key, entry in read_header(path).items():
                if key.endswith(".comfy_quant"):
                    file.seek(entry["offset_bytes"])
                    start, end = entry["data_offsets"]
                    note = file.read(min(end - start, _MAX_NOTE_BYTES))
                    layers[key.removesuffix(".comfy_quant")] = json.loads(note)
        formats = {layer: note if isinstance(note, str) else note["format"] for layer, note in layers.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged: its comfy_quant notes name no format. Copy it again.") from None
    for layer, name in formats.items():
        if name not in _FORMATS:
            raise InputError(f"{path} has {layer} in the format {name}, which is not read. {PLAIN_REMEDY}")


def separated(tensors: Tensors, files: Sequence[Path]) -> tuple[Tensors, dict[str, str]]:
    """One component's tensors without the format's own, and the key of each weight's scale."""
    plain, scales = {}, {}
    for key, tensor in tensors.items():
        found = _SCALE.fullmatch(key) or _BESIDE.fullmatch(key)
        if not found or (weight := f"{found[1]}.weight") not in tensors:
            plain[key] = tensor
        elif found.re is _SCALE:
            rows = tensors[weight].shape[:1]
            if weight in scales or not tensor.is_floating_point() or not _is_scale(tensor, rows):
                raise InputError(
                    f"{files[0]}: {key} has the shape {list(tensor.shape)}, but a weight must have one "
                    f"floating-point scale, or one for each row. {PLAIN_REMEDY}"
                )
            scales[weight] = key
    plain = {key: tensor for key, tensor in plain.items() if not _MARKER.fullmatch(key)}
    if len(plain) < len(tensors):
        ranks = {2, *(plain[weight].ndim for weight in scales)}
        coded = (k for k, t in plain.items() if k.endswith(".weight") and is_fp8(t) and t.ndim in ranks)
        if bare := [key for key in coded if key not in scales]:
            raise InputError(
                f"{files[0]} has scaled FP8 weights, but no weight_scale or scale_weight for {some(bare)}. "
                "Download or convert it again."
            )
    return plain, scales


def refuse_bare_codes(tensors: Tensors, path: Path) -> None:
    """Some files keep their scales in another file, or have lost them. Only the data shows that."""
    keys = [key for key, tensor in tensors.items() if is_fp8(tensor) and tensor.ndim == 2]
    sampled = keys[:: len(keys) // _SAMPLED + 1]
    full = [key for key in sampled if tensors[key].float().abs().max() > _FULL_RANGE]
    if 2 * len(full) > len(sampled):
        raise InputError(
            f"{path} has FP8 weights that fill FP8's range, such as {full[0]}, but no weight_scale or "
            "scale_weight for them. Use a file that has its scales inside, or 16-bit weights."
        )


def _is_scale(tensor: torch.Tensor, rows: torch.Size) -> bool:
    return tensor.numel() == 1 or (tensor.shape[:1] == rows and tensor.numel() == len(tensor))


def decoded(weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (weight.float() * scale.float().reshape(-1, *[1] * (weight.ndim - 1))).to(dtype)
