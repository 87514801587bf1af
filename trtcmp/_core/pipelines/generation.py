"""Generating a batch of samples with a pipeline, and turning the sampling options into its call."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from trtcmp._config.sampling import PER_PROMPT, Sample, Sampling, flag
from trtcmp._core.pipelines.call_checks import checked_call, no_effect
from trtcmp._core.pipelines.calls import with_defaults
from trtcmp._core.pipelines.components import main_denoiser
from trtcmp._core.pipelines.conditioning import starting_latents, with_images
from trtcmp._core.pipelines.eight_bit import frames_of, picture_processors, rounding_on_device
from trtcmp._core.pipelines.family import Arguments, has_own_sampler
from trtcmp._core.pipelines.ip_adapter import processors
from trtcmp._core.pipelines.patching import replaced, wrapped
from trtcmp._core.pipelines.protocol import Pipeline, parameters
from trtcmp._core.pipelines.schedulers import make_scheduler
from trtcmp._util.errors import InputError, suggest

# The sampling options that a pipeline takes under the same name.
_DIRECT_OPTIONS = ("height", "width", "num_frames", "fps", "num_inference_steps", "guidance_scale")
# The sampling options that are attributes of the VAE, and the names of those attributes.
VAE_SWITCHES = {"vae_tiling": "use_tiling", "vae_slicing": "use_slicing"}
# The arguments that --pipeline-arg may never set.
_RESERVED_ARGUMENTS = ("prompt", "generator", "output_type", "return_dict")
# The arguments that hold a list with an item for each sample.
_PER_SAMPLE_ARGUMENTS = ("prompt", "negative_prompt", "generator")


@dataclass(frozen=True)
class Generated:
    """One generated image or video."""

    frames: np.ndarray  # HxWxC, or FxHxWxC for a video; floats in [0, 1], or uint8
    blanked: bool  # whether the pipeline's safety checker replaced it with black
    fault: str | None = None  # where an engine first gave NaN or infinity
    engine_calls: int | None = None  # how often the denoisers' engines ran for its batch
    unskipped_reason: str | None = None  # why a variant that skips steps ran all of them for this output

    @property
    def finite(self) -> bool:
        return self.frames.dtype == np.uint8 or bool(np.isfinite(self.frames).all())

    @property
    def failure(self) -> str | None:
        """Where NaN or infinity appeared, or None if it did not."""
        return self.fault or (None if self.finite else "NaN or infinity in the decoded output")


def generate(
    pipeline: Pipeline, sampling: Sampling, samples: Sequence[Sample], *, eight_bit: bool = False
) -> list[Generated]:
    """Generate one output for each sample, in one call of the pipeline.

    Engines have a fixed batch size, so a short batch is filled up with copies of its last sample. With
    `eight_bit`, the frames may be rounded to uint8 before they leave the GPU.
    """
    as_pil = eight_bit and bool(picture_processors(pipeline))
    batch = [*samples, *[samples[-1]] * (sampling.batch_size - len(samples))]
    generators = [torch.Generator().manual_seed(sample.seed) for sample in batch]
    with (
        configured(pipeline, sampling),
        checked_call(pipeline, _arguments(pipeline, sampling, batch), _defaults(sampling)) as arguments,
    ):
        check_accepted(pipeline, sampling, arguments)
        with (
            replaced(pipeline, "_progress_bar_config", {"disable": True}),
            fp32_noise(),
            dtypes_restored_on_failure(pipeline),
            torch.no_grad(),
            rounding_on_device(pipeline) if as_pil else nullcontext(),
            _watched_guardrail(pipeline) as withheld,
            starting_latents(pipeline, sampling, [sample.index for sample in batch]) as latents,
        ):
            arguments = arguments | latents | {"generator": generators}
            result = pipeline(**bare_if_single(pipeline, arguments), output_type="pil" if as_pil else "np")
    blanked = getattr(result, "nsfw_content_detected", None) or withheld or [False] * len(batch)
    as_array = frames_of if as_pil else np.asarray
    return [Generated(as_array(result[0][row]), bool(blanked[row])) for row in range(len(samples))]


def check_options(pipeline: Pipeline, sampling: Sampling, stored: Sampling | None = None) -> None:
    """Refuse a sampling option that the pipeline would ignore, unless it comes from the bundle's `stored`.

    `generate` checks only what its samples add, so a command calls this once before it starts.
    """
    arguments = _arguments(
        pipeline, sampling, [Sample(0, 0, "" if "prompt" in parameters(pipeline) else None)]
    )
    with configured(pipeline, sampling), checked_call(pipeline, arguments, _defaults(stored or Sampling())):
        pass


def _defaults(sampling: Sampling) -> Arguments:
    return {"negative_prompt": sampling.negative_prompt} | sampling.pipeline_args


def sampling_arguments(sampling: Sampling) -> tuple[Arguments, Arguments]:
    """Return the options that a pipeline takes under the same name, and those from --pipeline-arg."""
    direct = {name: value for name in _DIRECT_OPTIONS if (value := getattr(sampling, name)) is not None}
    return direct, {name: value for name, value in sampling.pipeline_args.items() if name not in PER_PROMPT}


def _arguments(pipeline: Pipeline, sampling: Sampling, batch: Sequence[Sample]) -> Arguments:
    """Build the pipeline's arguments for a batch, apart from the generators and the starting latents."""
    (arguments, extra), accepted = sampling_arguments(sampling), parameters(pipeline)
    if "fps" not in accepted and "num_frames" in accepted:
        arguments.pop("fps", None)  # then it is only the frame rate of the saved video
    if any(sample.prompt is not None for sample in batch):
        arguments["prompt"] = [sample.prompt for sample in batch]
    elif "batch_size" in accepted or len(batch) > 1:
        arguments["batch_size"] = len(batch)
    negatives = [sampling.negative_for(sample) for sample in batch]
    if any(negative is not None for negative in negatives):
        arguments["negative_prompt"] = [negative or "" for negative in negatives]
    for name in extra:
        if name in _RESERVED_ARGUMENTS or name in arguments:
            setter = flag(name) if name in ("prompt", *Sampling.model_fields) else "trtcmp"
            raise InputError(
                f"--pipeline-arg cannot set {name!r}, since {setter} sets it. Leave it out.",
                option=name,
                reason=f"{name} is fixed for this model.",
            )
    return with_images(pipeline, sampling, len(batch), arguments) | extra


def check_accepted(pipeline: Pipeline, sampling: Sampling, names: Iterable[str]) -> None:
    """Refuse any of these arguments that the pipeline does not take, naming the option that set it."""
    accepted, class_name = parameters(pipeline), type(pipeline).__name__
    for name in names:
        if name in accepted:
            continue
        if name == "strength" and not sampling.image:
            raise no_effect(name, "there is no image to start from", "Give --image, or leave it out.")
        if name in sampling.pipeline_args:
            raise no_effect(name, f"{class_name} takes no {name!r}", suggest(name, accepted))
        raise no_effect(name, f"{class_name} takes no {name}")


def bare_if_single(pipeline: Pipeline, arguments: Arguments) -> Arguments:
    """Unwrap the per-sample lists of a batch of one, because some of diffusers' pipelines take no lists.

    The function of a `trtcmp.Model` always gets lists.
    """
    lists = {name: value for name in _PER_SAMPLE_ARGUMENTS if isinstance(value := arguments.get(name), list)}
    if has_own_sampler(pipeline) or any(len(items) != 1 for items in lists.values()):
        return arguments
    return arguments | {name: items[0] for name, items in lists.items()}


@contextmanager
def configured(pipeline: Pipeline, sampling: Sampling) -> Iterator[None]:
    """Apply the options that are not arguments of a call: the scheduler, the VAE's and the IP-Adapter's."""
    with ExitStack() as stack:
        if (scale := sampling.ip_adapter_scale) is not None:
            for processor in processors(main_denoiser(pipeline)):
                stack.enter_context(replaced(processor, "scale", [scale] * len(processor.scale)))
        if sampling.scheduler is not None or sampling.scheduler_args:
            scheduler = make_scheduler(pipeline, sampling.scheduler, sampling.scheduler_args)
            stack.enter_context(replaced(pipeline, "scheduler", scheduler))
        for option, switch in VAE_SWITCHES.items():
            if getattr(sampling, option):
                stack.enter_context(replaced(pipeline.vae, switch, True))
        yield


def fp32_noise() -> AbstractContextManager[None]:
    """Draw seeded noise in FP32 and then cast it, so that a seed gives the same noise in every dtype."""

    def randn(
        original: Callable[..., torch.Tensor],
        *size: object,
        dtype: torch.dtype | None = None,
        **options: object,
    ) -> torch.Tensor:
        if options.get("generator") is None or dtype is None or not dtype.is_floating_point:
            return original(*size, dtype=dtype, **options)
        return original(*size, dtype=torch.float32, **options).to(dtype)

    return wrapped(torch, "randn", randn)


@contextmanager
def dtypes_restored_on_failure(pipeline: Pipeline) -> Iterator[None]:
    """Restore the VAE's dtypes if the block fails.

    SDXL and others cast their VAE to FP32 to encode or decode, and cast it back only if that succeeds.
    Every later call would then hand 16-bit latents to an FP32 VAE. A cast that ran out of memory is half
    done, so each tensor is restored separately.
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
def _watched_guardrail(pipeline: Pipeline) -> Iterator[list[bool]]:
    """Yield a list that records, for each output, whether a Cosmos-style guardrail withheld it."""
    withheld: list[bool] = []
    guardrail = getattr(pipeline, "safety_checker", None)

    def check_text(original: Callable[[str], bool], prompt: str) -> bool:
        if not original(prompt):
            raise InputError(
                f"The pipeline's safety checker refuses the prompt {prompt!r:.200}. Use another.",
                option="prompt",
                reason="The model's safety checker refuses this prompt.",
            )
        return True

    def check_video(original: Callable[[np.ndarray], np.ndarray | None], frames: np.ndarray) -> np.ndarray:
        checked = original(frames)
        withheld.append(checked is None)
        return np.zeros_like(frames) if checked is None else checked  # most pipelines crash on None

    with ExitStack() as stack:
        if hasattr(guardrail, "check_video_safety"):
            stack.enter_context(wrapped(guardrail, "check_text_safety", check_text))
            stack.enter_context(wrapped(guardrail, "check_video_safety", check_video))
        yield withheld


def check_vae_options(
    pipeline: Pipeline, sampling: Sampling, shape_ranges: Mapping[str, tuple[int, int]]
) -> None:
    """Refuse VAE tiling or slicing if it would do nothing, even at the largest size of the shape ranges."""
    largest = sampling.with_(**{name: most for name, (_, most) in shape_ranges.items()})
    for option in VAE_SWITCHES:
        if getattr(sampling, option) and (reason := _why_useless(option, pipeline, largest)):
            raise InputError(
                f"{flag(option)} would have no effect: {reason}. Pass {flag('no_' + option)}.", option=option
            )


def _why_useless(option: str, pipeline: Pipeline, sampling: Sampling) -> str | None:
    """Say why one of the VAE's options would do nothing, or return None if it may have an effect."""
    vae = getattr(pipeline, "vae", None)
    if not hasattr(vae, VAE_SWITCHES[option]):
        return f"{type(pipeline).__name__} has no VAE that supports it"
    if option == "vae_slicing":
        return (
            "it decodes a batch sample by sample, and --batch-size is 1" if sampling.batch_size == 1 else None
        )
    square = getattr(vae, "tile_sample_min_size", None)
    tile = [getattr(vae, f"tile_sample_min_{axis}", square) for axis in ("height", "width")]
    default = None if sampling.image or sampling.control_image else default_size(pipeline)
    size = [sampling.height or default, sampling.width or default]
    if all(isinstance(a, int) and isinstance(b, int) and a <= b for a, b in zip(size, tile, strict=True)):
        return f"{size[1]}x{size[0]} pixels fit in one tile of {tile[1]}x{tile[0]}"
    return None


def default_size(pipeline: Pipeline) -> int | None:
    """Return the height and width in pixels that the pipeline uses by default, if it declares one number."""
    unet = getattr(pipeline, "unet", None)
    latent = getattr(pipeline, "default_sample_size", None) or (unet and unet.config.sample_size)
    return latent * getattr(pipeline, "vae_scale_factor", 1) if isinstance(latent, int) else None


def guided(pipeline: Pipeline, sampling: Sampling, output: torch.Tensor) -> torch.Tensor:
    """Apply the pipeline's guidance to a denoiser's output, if that stacks both branches in its batch."""
    defaults = with_defaults(pipeline.__call__, {})
    # Under true CFG, guidance_scale is either an input of the denoiser or another name for true_cfg_scale.
    true_cfg = ((defaults | sampling.pipeline_args).get("true_cfg_scale") or 1) > 1
    name = "true_cfg_scale" if true_cfg else "guidance_scale"
    scale = sampling.pipeline_args.get(name, sampling.guidance_scale)
    scale = defaults.get(name) if scale is None else scale
    if not isinstance(scale, int | float) or scale <= 1 or output.shape[:1] != (2 * sampling.batch_size,):
        return output
    return guidance(output.chunk(2), scale)


def guidance(predictions: Sequence[torch.Tensor], scale: float | torch.Tensor) -> torch.Tensor:
    """Combine the unconditional and the conditional prediction by classifier-free guidance."""
    unconditional, conditional = predictions
    difference = conditional - unconditional
    # Multiply in FP32, as torch does for a Python number. It would round a tensor's scale to 16 bits.
    return unconditional + (difference.float() * scale).to(difference.dtype)
