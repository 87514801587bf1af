"""Calling a stock pipeline on a batch of samples."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trtcmp._core.errors import InputError, suggest
from trtcmp._inputs.sampling import PER_PROMPT, Sample, Sampling, flag
from trtcmp._pipelines.conditioning import file_arguments
from trtcmp._pipelines.family import Arguments, family_of, has_own_sampler
from trtcmp._pipelines.ip_adapter import processors
from trtcmp._pipelines.latents import starting_latents
from trtcmp._pipelines.parts import find_parts
from trtcmp._pipelines.patching import replaced, wrapped
from trtcmp._pipelines.placement import VAE_SWITCHES
from trtcmp._pipelines.safety import watched_guardrail
from trtcmp._pipelines.schedulers import make_scheduler

_PLAIN_OPTIONS = ("height", "width", "num_frames", "fps", "num_inference_steps", "guidance_scale")
_OURS = ("prompt", "generator", "output_type", "return_dict")
_ONE_FOR_EACH = ("prompt", "negative_prompt", "generator")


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


def parameters(pipeline: Any) -> list[str]:
    return list(inspect.signature(pipeline.__call__).parameters)


def guided(pipeline: Any, sampling: Sampling, output: torch.Tensor) -> torch.Tensor:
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


def generate(pipeline: Any, sampling: Sampling, samples: Sequence[Sample]) -> list[Generated]:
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


def bare_if_single(pipeline: Any, arguments: Arguments) -> Arguments:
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
def dtypes_restored_on_failure(pipeline: Any) -> Iterator[None]:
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
def configured(pipeline: Any, sampling: Sampling) -> Iterator[None]:
    """With the options that are no arguments of a call: the scheduler, the VAE's, and the IP-Adapter's."""
    with ExitStack() as stack:
        if (scale := sampling.ip_adapter_scale) is not None:
            for each in processors(find_parts(pipeline)[0].module(pipeline)):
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


def _arguments(pipeline: Any, sampling: Sampling, batch: Sequence[Sample]) -> Arguments:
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


def check_accepted(pipeline: Any, sampling: Sampling, names: Iterable[str]) -> None:
    accepted, kind = parameters(pipeline), type(pipeline).__name__
    for name in names:
        if name in accepted:
            continue
        if name in sampling.pipeline_args:
            raise InputError(f"--pipeline-arg: {kind} takes no {name!r}. {suggest(name, accepted)}")
        raise InputError(f"{flag(name)} would have no effect: {kind} takes no {name}. Leave it out.")
