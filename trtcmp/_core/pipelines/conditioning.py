"""Turning the files among the sampling options (images, masks and latents) into a pipeline's arguments."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file

from trtcmp._config.sampling import Sampling
from trtcmp._core.inputs.masks import read_mask
from trtcmp._core.inputs.media import read_image
from trtcmp._core.pipelines.call_checks import check_multiple, no_effect
from trtcmp._core.pipelines.components import main_denoiser
from trtcmp._core.pipelines.family import Arguments, family_of, has_own_sampler
from trtcmp._core.pipelines.patching import wrapped
from trtcmp._core.pipelines.protocol import Pipeline, parameters
from trtcmp._util.errors import InputError

_ShapeCheck = Callable[[Sequence[int]], None]  # gets the shape of one sample's latents in the pipeline
_Latents = torch.Tensor | tuple[torch.Tensor, ...]  # what `prepare_latents` returns; the noise comes first


def with_images(pipeline: Pipeline, sampling: Sampling, batch_size: int, arguments: Arguments) -> Arguments:
    """Add the images that `sampling` names to `arguments`. All but an IP-Adapter's are resized alike."""
    images, accepted = _read_images(sampling), parameters(pipeline)
    if ip_adapter_image := images.pop("ip_adapter_image", None):  # it applies to the whole batch
        arguments = arguments | {"ip_adapter_image": ip_adapter_image}
    if not images:
        return arguments
    first = next(iter(images.values()))
    size = (sampling.width or first.width, sampling.height or first.height)
    if "height" not in accepted:  # such a pipeline takes its size from the image, and silently rounds it down
        arguments = {name: value for name, value in arguments.items() if name not in ("height", "width")}
        factor = getattr(pipeline, "vae_scale_factor", 1)
        for name in ("height", "width"):
            check_multiple(name, getattr(sampling, name) or 0, factor)
    # diffusers' video pipelines resize their first frame themselves, and many of its pipelines take no
    # list for a batch of one. The function of a `trtcmp.Model` always gets lists of resized images.
    from_diffusers = not has_own_sampler(pipeline)
    if not (from_diffusers and {"num_frames", "height"} <= {*accepted}):
        images = {name: image.resize(size) for name, image in images.items()}
    added: Arguments = dict(images)
    if controls := [added.pop(name) for name in images if name.startswith("control_image")]:
        added[_control_argument(pipeline)] = controls if len(controls) > 1 else controls[0]
    unbatched = added if from_diffusers and batch_size == 1 else shared_images(pipeline)
    return arguments | {
        name: image if name in unbatched else [image] * batch_size for name, image in added.items()
    }


def _control_argument(pipeline: Pipeline) -> str:
    """Name the argument for the control image. Text-to-image ControlNet pipelines call it `image`."""
    as_image = "control_image" not in parameters(pipeline) and hasattr(pipeline, "controlnet")
    return "image" if as_image else "control_image"


def controlnets(pipeline: Pipeline) -> int:
    """Count the pipeline's ControlNets."""
    controlnet = getattr(pipeline, "controlnet", None)
    return 0 if controlnet is None else len(getattr(controlnet, "nets", [controlnet]))


def shared_images(pipeline: Pipeline) -> tuple[str, ...]:
    """Name the image arguments that apply to the whole batch, where a list is not one image per output."""
    if controlnets(pipeline) > 1:  # the list has an image for each ControlNet
        return (_control_argument(pipeline),)
    return ("image",) if family_of(pipeline).shared_image else ()


def check_images(sampling: Sampling) -> None:
    """Refuse an image that cannot be read, and a mask that is turned the other way than its image."""
    images = _read_images(sampling)
    image, mask = images.get("image"), images.get("mask_image")
    if image and mask and image.size == mask.size[::-1] != mask.size:  # only one has an EXIF rotation
        reason = (
            f"The mask is {mask.width}x{mask.height}, but the image is {image.width}x{image.height} when it "
            "is upright. Save the mask turned the same way."
        )
        raise InputError(f"--mask-image: {reason}", option="mask_image", reason=reason)


def _read_images(sampling: Sampling) -> dict[str, Image.Image]:
    return {
        name: read_mask(path) if name == "mask_image" else Image.fromarray(read_image(path))
        for name, path in sampling.files().items()
        if name != "latents"
    }


@contextmanager
def starting_latents(pipeline: Pipeline, sampling: Sampling, indices: Sequence[int]) -> Iterator[Arguments]:
    """Make the pipeline's call in the block start from --latents, and yield the arguments to add to it.

    The sample with index i starts from row i of the file. The rows repeat if there are too few.
    """
    if (path := sampling.files().get("latents")) is None:
        yield {}
        return
    rows = _read_latents(path)
    latents = torch.stack([rows[index % len(rows)] for index in indices])

    def check(expected: Sequence[int]) -> None:
        if tuple(expected) != rows.shape[1:]:
            raise InputError(
                f"--latents: {path} has the shape {tuple(rows.shape)}, but at this size the model takes "
                f"(samples, {', '.join(map(str, expected))}). Check the file, --height and --width.",
                option="height",
                reason="The starting latents are for another size.",
            )

    accepted = parameters(pipeline)
    unused = no_effect(
        "latents", f"{type(pipeline).__name__} does not start from pure noise", "Give --latents ''."
    )
    if sampling.image and not sampling.mask_image and "strength" in accepted:  # image-to-image
        raise unused
    if "latents" in accepted:
        with _checked_by_pipeline(pipeline, check):
            yield {"latents": latents.to(pipeline._execution_device, main_denoiser(pipeline).dtype)}
        return
    with _as_first_noise(latents, check) as unused_rows:
        yield {}
    if unused_rows:
        raise unused


def _checked_by_pipeline(pipeline: Pipeline, check: _ShapeCheck) -> AbstractContextManager[None]:
    """Have the pipeline draw latents of its own, and pass their shape to `check`.

    Most pipelines accept latents of any shape, and then ignore the height and the width.
    """

    def prepare(original: Callable[..., _Latents], *args: object, **kwargs: object) -> _Latents:
        bound = inspect.signature(original).bind(*args, **kwargs)
        if {"latents", "generator"} <= bound.arguments.keys():
            bound.arguments.update(latents=None, generator=torch.Generator())
            drawn = original(*bound.args, **bound.kwargs)
            check((drawn[0] if isinstance(drawn, tuple) else drawn).shape[1:])
        return original(*args, **kwargs)

    return (
        wrapped(pipeline, "prepare_latents", prepare)
        if hasattr(pipeline, "prepare_latents")
        else nullcontext()
    )


@contextmanager
def _as_first_noise(latents: torch.Tensor, check: _ShapeCheck) -> Iterator[list[torch.Tensor]]:
    """Replace the first seeded noise with `latents`, and yield the list of the rows that are not yet used.

    This serves pipelines that take no `latents`, such as DDPM's.
    """
    unused_rows = list(latents)

    def randn(original: Callable[..., torch.Tensor], *size: object, **options: object) -> torch.Tensor:
        drawn = original(*size, **options)  # always drawn, so that the seed's later noise does not shift
        if not unused_rows or options.get("generator") is None:
            return drawn
        if drawn.shape == latents.shape:  # one generator for the whole batch
            unused_rows.clear()
            return latents.to(drawn)
        check(drawn.shape[1:] if drawn.ndim > 1 and len(drawn) == 1 else drawn.shape)
        return unused_rows.pop(0).reshape(drawn.shape).to(drawn)

    with wrapped(torch, "randn", randn):
        yield unused_rows


def _read_latents(path: Path) -> torch.Tensor:
    """Read the one tensor of a .npy or .safetensors file, which has a row for each sample."""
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
