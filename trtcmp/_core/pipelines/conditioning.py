"""Turning the files among the sampling options (images, masks and latents) into a pipeline's arguments."""

import inspect
from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors import SafetensorError
from safetensors.torch import load_file

from trtcmp._config.sampling import Sample, Sampling, flag
from trtcmp._core.inputs.media import read_image
from trtcmp._core.pipelines.components import find_components
from trtcmp._core.pipelines.family import Arguments, family_of, has_own_sampler
from trtcmp._core.pipelines.patching import wrapped
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError


def file_arguments(
    pipeline: Pipeline,
    accepted: Sequence[str],
    sampling: Sampling,
    batch: Sequence[Sample],
    arguments: Arguments,
) -> Arguments:
    """`arguments` with the images that `sampling` names, all of one size but for an IP-Adapter's."""
    images = _read_images(sampling)
    if style := images.pop("ip_adapter_image", None):  # which serves the whole batch
        arguments = arguments | {"ip_adapter_image": style}
    if not images:
        return arguments
    first = next(iter(images.values()))
    size = (sampling.width or first.width, sampling.height or first.height)
    if "height" not in accepted:  # such a pipeline takes its size from the image, and rounds it down unasked
        arguments = {name: value for name, value in arguments.items() if name not in ("height", "width")}
        factor = getattr(pipeline, "vae_scale_factor", 1)
        for name in ("height", "width"):
            if (value := getattr(sampling, name) or 0) % factor:
                raise InputError(f"{flag(name)} is {value}, but must be a multiple of {factor}.")
    stock = not has_own_sampler(pipeline)  # a user's function always gets lists, at the size
    if not (stock and {"num_frames", "height"} <= {*accepted}):  # a video's pipeline scales its first frame
        images = {name: image.resize(size) for name, image in images.items()}
    given: Arguments = dict(images)
    if controls := [given.pop(name) for name in images if name.startswith("control_image")]:
        given[control_argument(pipeline, accepted)] = controls if len(controls) > 1 else controls[0]
    bare = given if stock and len(batch) == 1 else shared_pictures(pipeline)  # many pipelines take no list
    return arguments | {name: each if name in bare else [each] * len(batch) for name, each in given.items()}


def control_argument(pipeline: Pipeline, accepted: Container[str]) -> str:
    """Text-to-image ControlNet pipelines call it `image`."""
    return "image" if "control_image" not in accepted and hasattr(pipeline, "controlnet") else "control_image"


def controlnets(pipeline: Pipeline) -> int:
    own = getattr(pipeline, "controlnet", None)
    return 0 if own is None else len(getattr(own, "nets", [own]))


def shared_pictures(pipeline: Pipeline) -> tuple[str, ...]:
    """The arguments that serve every output of a call. A list there is not one picture for each."""
    if controlnets(pipeline) > 1:  # one for each of them
        return (control_argument(pipeline, inspect.signature(pipeline.__call__).parameters),)
    return ("image",) if family_of(pipeline).one_picture else ()


def check_images(sampling: Sampling) -> None:
    mask = _read_images(sampling).get("mask_image")
    if mask is not None and np.asarray(mask).max() < 128:
        warn(f"The mask {sampling.mask_image} selects nothing: white or transparent is what gets repainted.")


def read_mask(path: Path) -> Image.Image:
    """White where the picture is repainted.

    A file with transparency is either white strokes on an empty layer, where the strokes are the
    mask, or a picture with a part erased, where the hole is.
    """
    shown = Image.fromarray(read_image(path)).convert("L")  # over white; this also refuses a bad file
    with Image.open(path) as file:
        if not file.has_transparency_data:
            return shown
        alpha = ImageOps.exif_transpose(file).convert("RGBA").getchannel("A")
    if np.asarray(alpha).min() == 255:
        return shown
    strokes = np.asarray(shown).min() >= 250 and np.asarray(alpha).any()
    return alpha if strokes else ImageOps.invert(alpha)


def _read_images(sampling: Sampling) -> dict[str, Image.Image]:
    return {
        name: read_mask(path) if name == "mask_image" else Image.fromarray(read_image(path))
        for name, path in sampling.files().items()
        if name != "latents"
    }


@contextmanager
def starting_latents(pipeline: Pipeline, sampling: Sampling, indices: Sequence[int]) -> Iterator[Arguments]:
    """Yield what to add to the pipeline's call, so that sample i starts from row i. Rows repeat."""
    if (path := sampling.files().get("latents")) is None:
        yield {}
        return
    rows = _read(path)
    latents = torch.stack([rows[index % len(rows)] for index in indices])

    def check(expected: Sequence[int]) -> None:
        if tuple(expected) != rows.shape[1:]:
            raise InputError(
                f"--latents: {path} has the shape {tuple(rows.shape)}, but at this size the model takes "
                f"(samples, {', '.join(map(str, expected))}). Check the file, --height and --width."
            )

    accepted = inspect.signature(pipeline.__call__).parameters
    unused = f"--latents would have no effect: {type(pipeline).__name__} does not start from pure noise."
    if sampling.image and not sampling.mask_image and "strength" in accepted:  # image-to-image
        raise InputError(unused)
    if "latents" in accepted:
        dtype: Any = find_components(pipeline)[0].module(pipeline).dtype
        with _checked_by_pipeline(pipeline, check):
            yield {"latents": latents.to(pipeline._execution_device, dtype)}
        return
    with _as_first_noise(latents, check) as waiting:
        yield {}
    if waiting:
        raise InputError(unused)


def _checked_by_pipeline(pipeline: Pipeline, check: Any) -> AbstractContextManager[None]:
    """Most pipelines take latents of any shape, and then ignore the size. So ask for their own."""

    def prepare(original: Any, *args: Any, **kwargs: Any) -> Any:
        own = inspect.signature(original).bind(*args, **kwargs)
        if {"latents", "generator"} <= own.arguments.keys():
            own.arguments.update(latents=None, generator=torch.Generator())
            drawn = original(*own.args, **own.kwargs)
            check((drawn[0] if isinstance(drawn, tuple) else drawn).shape[1:])
        return original(*args, **kwargs)

    return (
        wrapped(pipeline, "prepare_latents", prepare)
        if hasattr(pipeline, "prepare_latents")
        else nullcontext()
    )


@contextmanager
def _as_first_noise(latents: torch.Tensor, check: Any) -> Iterator[list[torch.Tensor]]:
    """For a pipeline with no `latents`, such as DDPM's: its first seeded draws are its samples' starts."""
    waiting = list(latents)

    def randn(original: Any, *size: Any, **options: Any) -> torch.Tensor:
        drawn = original(*size, **options)  # even when it is replaced, so that later noise is the seed's own
        if not waiting or options.get("generator") is None:
            return drawn
        if drawn.shape == latents.shape:  # one generator for the whole batch
            waiting.clear()
            return latents.to(drawn)
        check(drawn.shape[1:] if drawn.ndim > 1 and len(drawn) == 1 else drawn.shape)
        return waiting.pop(0).reshape(drawn.shape).to(drawn)

    with wrapped(torch, "randn", randn):
        yield waiting


def _read(path: Path) -> torch.Tensor:
    try:
        if path.suffix.lower() == ".npy":
            tensors = [torch.from_numpy(np.load(path, allow_pickle=False))]
        else:
            tensors = list(load_file(path).values())
    except (ValueError, EOFError, TypeError, SafetensorError) as error:
        raise InputError(
            f"--latents: {path} is not a .npy or .safetensors file of numbers: {error}"
        ) from None
    if len(tensors) != 1:
        raise InputError(f"--latents: {path} holds {len(tensors)} tensors, but must hold one.")
    rows = tensors[0]
    if rows.ndim < 2 or not len(rows):
        raise InputError(
            f"--latents: {path} has the shape {tuple(rows.shape)}, but needs a row for each sample."
        )
    if not rows.is_floating_point() or not rows.float().isfinite().all():
        raise InputError(f"--latents: {path} must hold finite floating-point numbers.")
    return rows
