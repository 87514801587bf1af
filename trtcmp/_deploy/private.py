"""Leaving out of a pack what belongs to whoever built it: prompts, pictures and paths."""

import json
from pathlib import Path
from typing import TypeVar

from trtcmp._bundle.manifest import WITHHELD, Calibration, Manifest, Source, Stored
from trtcmp._core.files import write_text
from trtcmp._core.records import read_json
from trtcmp._inputs.media import read_image
from trtcmp._inputs.sampling import FILE_FIELDS, Sampling

_ORIGIN_KEYS = ("_name_or_path", "name_or_path")  # where diffusers and transformers note a model's folder

_Stored = TypeVar("_Stored", bound=Stored)


def without_build_inputs(manifest: Manifest, sampling: Sampling) -> Manifest:
    """`sampling` is the bundle's, with its pictures where they are now. Only their sizes are kept.

    The stored calls hold the first prompt's embedding and the picture made from it, so they stay only if
    that prompt is a built-in one.
    """
    pictures = sampling.with_(latents=None).files()
    sizes = {name: read_image(path).shape[1::-1] for name, path in pictures.items()}
    variants = {
        name: variant.with_(calibration=variant.calibration and _calibration(variant.calibration))
        for name, variant in manifest.variants.items()
    }
    return manifest.with_(
        sampling=_without_files(manifest.sampling),
        variants=variants,
        stock_sample=manifest.stock_sample if manifest.public_calls else None,
        packed=manifest.packed.with_(withheld_pictures=sizes, withheld_calls=not manifest.public_calls),
    )


def without_source_paths(manifest: Manifest) -> Manifest:
    """For a self-contained pack, which needs none of them. A Hub id is no path, and stays."""
    origins = {
        component: {name: sha256 for name, sha256 in files.items() if sha256 is None}
        for component, files in manifest.origins.items()
    }
    return manifest.with_(source=_source(manifest.source), origins=origins)


def remove_paths_from_configs(folder: Path) -> None:
    for path in (*folder.rglob("*config.json"), *folder.rglob("model_index.json")):
        if (plain := _without_origin(config := read_json(path))) != config:
            write_text(path, json.dumps(plain, indent=2) + "\n")


def _without_origin(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: _without_origin(item) for key, item in value.items() if key not in _ORIGIN_KEYS}


def _without_files(sampling: Sampling) -> Sampling:
    return sampling.with_(**dict.fromkeys(FILE_FIELDS))


def _calibration(calibration: Calibration) -> Calibration:
    prompts = WITHHELD if calibration.samples else calibration.prompts
    return calibration.with_(prompts=prompts, samples=(), sampling=_without_files(calibration.sampling))


def _source(source: Source) -> Source:
    added = ("config", "controlnet", "ip_adapter", "image_encoder")
    return _placeless(source).with_(
        **{name: _placeless(stored) for name in added if (stored := getattr(source, name))},
        more_controlnets=tuple(map(_placeless, source.more_controlnets)),
        loras=tuple(lora if lora.revision else lora.with_(path=WITHHELD) for lora in source.loras),
        modelopt_checkpoint=source.modelopt_checkpoint and WITHHELD,
    )


def _placeless(stored: _Stored) -> _Stored:
    return stored.with_(model=WITHHELD) if stored.kind in ("folder", "file") else stored
