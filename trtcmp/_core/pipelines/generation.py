"""Calling a diffusers pipeline on a batch of samples."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trtcmp._config.sampling import PER_PROMPT, Sample, Sampling, flag
from trtcmp._core.pipelines.components import find_components
from trtcmp._core.pipelines.conditioning import file_arguments, starting_latents
from trtcmp._core.pipelines.family import Arguments, family_of, has_own_sampler
from trtcmp._core.pipelines.ip_adapter import processors
from trtcmp._core.pipelines.patching import replaced, wrapped
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.pipelines.schedulers import make_scheduler
from trtcmp._util.errors import InputError, suggest

VAE_SWITCHES = {"vae_tiling": "use_tiling", "vae_slicing": "use_slicing"}

_PLAIN_OPTIONS = ("height", "width", "num_frames", "fps", "num_inference_steps", "guidance_scale")
_OURS = ("prompt", "generator", "output_type", "return_dict")
_ONE_FOR_EACH = ("prompt", "negative_prompt", "generator")


@contextmanager
def watched_guardrail(pipeline: Pipeline) -> Iterator[list[bool]]:
    """Yield a list that gets, for each output, whether a guardrail of Cosmos's kind withheld it."""
    withheld: list[bool] = []
    guardrail = getattr(pipeline, "safety_checker", None)

    def check_text(original: Any, prompt: str) -> bool:
        if not original(prompt):
            raise InputError(f"The pipeline's safety checker refuses the prompt {prompt!r}. Use another.")
        return True

    def check_video(original: Any, frames: np.ndarray) -> np.ndarray:
        checked = original(frames)
        withheld.append(checked is None)
        return np.zeros_like(frames) if checked is None else checked  # most pipelines crash on the None

    if not hasattr(guardrail, "check_video_safety"):
        yield withheld
        return
    with (
        wrapped(guardrail, "check_text_safety", check_text),
        wrapped(guardrail, "check_video_safety", check_video),
    ):
        yield withheld


def check_vae_options(
    pipeline: Pipeline, sampling: Sampling, ranges: Mapping[str, tuple[int, int]], engines: Collection[str]
) -> None:
    """Refuse an option that would do nothing at any size in `ranges`."""
    largest = sampling.with_(**{name: most for name, (_, most) in ranges.items()})
    for option in VAE_SWITCHES:
        if getattr(sampling, option) and (reason := _why_useless(option, pipeline, largest, engines)):
            raise InputError(f"{flag(option)} would have no effect: {reason}. Pass {flag('no_' + option)}.")


def _why_useless(option: str, pipeline: Pipeline, sampling: Sampling, engines: Collection[str]) -> str | None:
    vae = getattr(pipeline, "vae", None)
    if not hasattr(vae, VAE_SWITCHES[option]):
        return f"{type(pipeline).__name__} has no VAE that can do it"
    if "vae_decoder" in engines:
        return "the VAE's decoder is an engine, which takes the whole batch at full size"
    if option == "vae_slicing":
        return (
            "it decodes a batch sample by sample, and --batch-size is 1" if sampling.batch_size == 1 else None
        )
    square = getattr(vae, "tile_sample_min_size", None)
    tile = [getattr(vae, f"tile_sample_min_{side}", square) for side in ("height", "width")]
    default = None if sampling.image or sampling.control_image else default_size(pipeline)
    size = [sampling.height or default, sampling.width or default]
    if all(isinstance(a, int) and isinstance(b, int) and a <= b for a, b in zip(size, tile, strict=True)):
        return f"{size[1]}x{size[0]} pixels fit in one tile of {tile[1]}x{tile[0]}"
    return None


def default_size(pipeline: Pipeline) -> int | None:
    unet = getattr(pipeline, "unet", None)
    latent = getattr(pipeline, "default_sample_size", None) or (unet and unet.config.sample_size)
    return latent * getattr(pipeline, "vae_scale_factor", 1) if isinstance(latent, int) else None


@dataclass(frozen=True)
class Generated:
    frames: np.ndarray  # HxWxC, or FxHxWxC for a video; in [0, 1]
    blanked: bool  # by the pipeline's safety checker
    fault: str | None = None  # where an engine first gave NaN or infinity
    engine_calls: int | None = None  # of the denoisers, for its batch

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.frames).all())

    @property
    def failure(self) -> str | None:
        return self.fault or (None if self.finite else "NaN or infinity in the decoded output")


def parameters(pipeline: Pipeline) -> list[str]:
    return list(inspect.signature(pipeline.__call__).parameters)


def guided(pipeline: Pipeline, sampling: Sampling, output: torch.Tensor) -> torch.Tensor:
    """Guidance over an output whose batch has the unconditional half and then the conditional one."""
    defaults = {name: each.default for name, each in inspect.signature(pipeline.__call__).parameters.items()}
    # Where this is on, guidance_scale is an input of the denoiser or another name for it.
    two_calls = ((defaults | sampling.pipeline_args).get("true_cfg_scale") or 1) > 1
    name = "true_cfg_scale" if two_calls else "guidance_scale"
    scale = sampling.pipeline_args.get(name, sampling.guidance_scale)
    scale = defaults.get(name) if scale is None else scale
    if not isinstance(scale, int | float) or scale <= 1 or output.shape[:1] != (2 * sampling.batch_size,):
        return output
    return guidance(output.chunk(2), scale)


def guidance(predictions: Sequence[torch.Tensor], scale: float | torch.Tensor) -> torch.Tensor:
    unconditional, conditional = predictions
    difference = conditional - unconditional
    # In FP32, as torch multiplies by a Python number. By a tensor, it would round the scale to 16 bits.
    return unconditional + (difference.float() * scale).to(difference.dtype)


def generate(pipeline: Pipeline, sampling: Sampling, samples: Sequence[Sample]) -> list[Generated]:
    """One output for each sample. A short batch is filled up, since engines have a fixed one."""
    batch = [*samples, *[samples[-1]] * (sampling.batch_size - len(samples))]
    generators = [torch.Generator().manual_seed(sample.seed) for sample in batch]
    with ExitStack() as stack:
        arguments = stack.enter_context(
            family_of(pipeline).calling(pipeline, _arguments(pipeline, sampling, batch))
        )
        check_accepted(pipeline, sampling, arguments)
        stack.enter_context(configured(pipeline, sampling))
        stack.enter_context(replaced(pipeline, "_progress_bar_config", {"disable": True}))
        stack.enter_context(fp32_noise())
        stack.enter_context(dtypes_restored_on_failure(pipeline))
        stack.enter_context(torch.no_grad())
        withheld = stack.enter_context(watched_guardrail(pipeline))
        rows = [sample.index for sample in batch]
        arguments = arguments | stack.enter_context(starting_latents(pipeline, sampling, rows))
        result = pipeline(**bare_if_single(pipeline, arguments | {"generator": generators}), output_type="np")
    blanked = getattr(result, "nsfw_content_detected", None) or withheld or [False] * len(batch)
    return [Generated(np.asarray(result[0][row]), bool(blanked[row])) for row in range(len(samples))]


def bare_if_single(pipeline: Pipeline, arguments: Arguments) -> Arguments:
    """Some stock pipelines take no list, even of one. A user's function always gets lists."""
    lists = {name: own for name in _ONE_FOR_EACH if isinstance(own := arguments.get(name), list)}
    if has_own_sampler(pipeline) or any(len(own) != 1 for own in lists.values()):
        return arguments
    return arguments | {name: own[0] for name, own in lists.items()}


def fp32_noise() -> AbstractContextManager[None]:
    """Draw seeded noise in FP32 and then cast it, so that a seed means the same in every dtype."""

    def randn(original: Any, *size: Any, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
        if options.get("generator") is None or dtype is None or not dtype.is_floating_point:
            return original(*size, dtype=dtype, **options)
        return original(*size, dtype=torch.float32, **options).to(dtype)

    return wrapped(torch, "randn", randn)


@contextmanager
def dtypes_restored_on_failure(pipeline: Pipeline) -> Iterator[None]:
    """Undo the casts of a call that fails.

    SDXL and others widen their VAE to FP32 to encode or decode, and narrow it again only if that succeeds.
    Every later call would then hand it 16-bit latents. A cast that ran out of memory is half done, so each
    tensor is put back by itself.
    """

    def tensors() -> list[torch.Tensor]:
        vaes = (getattr(pipeline, name, None) for name in ("vae", "vqvae"))
        return [
            t for vae in vaes if isinstance(vae, torch.nn.Module) for t in (*vae.parameters(), *vae.buffers())
        ]

    dtypes = [tensor.dtype for tensor in tensors()]
    try:
        yield
    except BaseException:
        for tensor, dtype in zip(tensors(), dtypes, strict=True):
            tensor.data = tensor.data.to(dtype)
        raise


@contextmanager
def configured(pipeline: Pipeline, sampling: Sampling) -> Iterator[None]:
    """With the options that are no arguments of a call: the scheduler, the VAE's, and the IP-Adapter's."""
    with ExitStack() as stack:
        if (scale := sampling.ip_adapter_scale) is not None:
            for each in processors(find_components(pipeline)[0].module(pipeline)):
                stack.enter_context(replaced(each, "scale", [scale] * len(each.scale)))
        if sampling.scheduler is not None or sampling.scheduler_args:
            scheduler = make_scheduler(pipeline, sampling.scheduler, sampling.scheduler_args)
            stack.enter_context(replaced(pipeline, "scheduler", scheduler))
        for option, switch in VAE_SWITCHES.items():
            if getattr(sampling, option):
                stack.enter_context(replaced(pipeline.vae, switch, True))
        yield


def sampling_arguments(sampling: Sampling) -> tuple[Arguments, Arguments]:
    """The options that are arguments as they stand, and the user's further ones."""
    plain = {name: value for name in _PLAIN_OPTIONS if (value := getattr(sampling, name)) is not None}
    return plain, {name: value for name, value in sampling.pipeline_args.items() if name not in PER_PROMPT}


def _arguments(pipeline: Pipeline, sampling: Sampling, batch: Sequence[Sample]) -> Arguments:
    (arguments, extra), accepted = sampling_arguments(sampling), parameters(pipeline)
    if "fps" not in accepted and "num_frames" in accepted:
        arguments.pop("fps", None)  # then it is only the rate of the saved video
    if any(sample.prompt is not None for sample in batch):
        arguments["prompt"] = [sample.prompt for sample in batch]
    elif "batch_size" in accepted or len(batch) > 1:
        arguments["batch_size"] = len(batch)
    negatives = [sampling.negative_for(sample) for sample in batch]
    if any(negative is not None for negative in negatives):
        arguments["negative_prompt"] = [negative or "" for negative in negatives]
    for name in extra:
        if name in _OURS or name in arguments:
            raise InputError(f"--pipeline-arg cannot set {name!r}: trtcmp or another option sets it.")
    return file_arguments(pipeline, accepted, sampling, batch, arguments) | extra


def check_accepted(pipeline: Pipeline, sampling: Sampling, names: Iterable[str]) -> None:
    accepted, kind = parameters(pipeline), type(pipeline).__name__
    for name in names:
        if name in accepted:
            continue
        if name in sampling.pipeline_args:
            raise InputError(f"--pipeline-arg: {kind} takes no {name!r}. {suggest(name, accepted)}")
        raise InputError(f"{flag(name)} would have no effect: {kind} takes no {name}. Leave it out.")
