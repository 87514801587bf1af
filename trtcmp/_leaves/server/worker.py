"""Making the waiting images or videos, a batch at a time, on the one thread that touches the engines."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch

from trtcmp._compare.timing import Stages, time_stages
from trtcmp._config.sampling import Sample
from trtcmp._core.device import cuda
from trtcmp._core.device.memory import release_memory
from trtcmp._core.inputs.media import to_uint8
from trtcmp._core.loaders.lora import Change
from trtcmp._core.loaders.lora_files import find_loras
from trtcmp._core.pipelines.generation import Generated
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.pipelines.tasks import for_task
from trtcmp._core.pipelines.truncation import truncations
from trtcmp._leaves.server.loras import LoraFile, LoraMix
from trtcmp._leaves.server.queue import SampleRequest
from trtcmp._leaves.server.refusals import ENGINES_BROKEN, Notice, Refusal, explain_rejection
from trtcmp._leaves.server.requests import Settings
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.runner import Runner
from trtcmp._runtime.steps import Hook, Step, hooked
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, StageError

# diffusers rejects arguments with a ValueError, and some schedulers reject too many steps with an IndexError.
_REJECTIONS = (InputError, ValueError, IndexError)
_CACHED_ADAPTERS = 16  # in the host's memory


class _Progress(Hook):
    """Tells a batch's requests how far their loop has come, and stops it once all are abandoned."""

    def __init__(self, batch: Sequence[SampleRequest], on_gpu: bool) -> None:
        self._batch, self._on_gpu, self._steps = batch, on_gpu, 1

    def loop_started(self, steps: int) -> None:
        self._steps = max(steps, 1)

    def around_step(self, step: Step, proceed: Callable[[], object]) -> object:
        if self._on_gpu:
            cuda.synchronize()  # or the host could be many steps ahead of the GPU
        if all(request.abandoned for request in self._batch):
            raise Refusal(400, "The video was deleted.")
        for request in self._batch:
            request.progress = min((step.index + 1) / self._steps, 1)
        return proceed()


class BatchWorker:
    """Answers batches of requests with one runner. `probe` is the sample with which it tests the engines."""

    def __init__(
        self,
        runner: Runner,
        run_config: RunConfig,
        probe: Sample,
        on_timed: Callable[[Stages], None] = lambda stages: None,
    ) -> None:
        """`on_timed` gets the time of each stage of every batch that a request asked for."""
        self._on_timed, self._is_video = on_timed, "num_frames" in run_config.bundle.manifest.served
        self._runner, self._run_config, self._probe = runner, run_config, probe
        self.broken = False  # whether a failure has left the engines unusable
        self._merged_loras: LoraMix = ()
        self._cached_lora = lru_cache(_CACHED_ADAPTERS)(self._read_lora)

    def self_test(self, batch_size: int) -> None:
        """Make a batch with the server's default settings, and discard it. This also warms up that size."""
        settings = Settings(self._run_config.sampling, None, False)
        if failure := self._generate([SampleRequest(settings, self._probe)] * batch_size)[0].failure:
            raise StageError(f"{self._run_config.name} gave {failure}. See `trtcmp compare --layers`.")

    def answer(self, batch: Sequence[SampleRequest]) -> None:
        """Give each request its pixels or a refusal.

        If the batch fails, each of its images is tried alone, so that only the one at fault is refused.
        """
        if refusal := self._attempt(batch):
            for request in batch:
                if len(batch) > 1 and not (self.broken or request.abandoned):
                    self.answer([request])
                else:
                    request.pixels.set_exception(refusal)

    def can_serve(self, file: LoraFile) -> bool:
        """Try an adapter as a request would use it, since only a call shows whether the engines clip it."""
        settings = Settings(self._run_config.sampling, None, False, ((file, 1.0),))
        refusal = self._attempt([SampleRequest(settings, self._probe)])
        if is_refused := refusal is not None and refusal.code != "content_policy_violation":
            warn(f"/v1/models will not list the adapter {file.name!r}. {refusal}")
        return not is_refused

    def _attempt(self, batch: Sequence[SampleRequest]) -> Refusal | None:
        """Give each request its pixels, or return why none got any."""
        if self.broken:
            return Refusal(503, ENGINES_BROKEN)
        settings = batch[0].settings
        try:
            outputs = self._generate(batch)
            images = [_checked_pixels(output, settings) for output in outputs]
            notices = [self._notices(*pair) for pair in zip(batch, outputs, strict=True)]
        except Refusal as refusal:  # copied, since its traceback would keep the call's tensors alive
            return Refusal(refusal.status, str(refusal), refusal.param, refusal.code)
        except _REJECTIONS as error:
            warn(f"A request was refused: {error!s:.1000}")
            return explain_rejection(
                error, settings.changed_fields(self._run_config.sampling, self._is_video)
            )
        except Exception:
            warn(f"A batch failed.\n{traceback.format_exc()}")
        else:
            for request, pixels, its_notices in zip(batch, images, notices, strict=True):
                request.notices.extend(its_notices)
                request.pixels.set_result(pixels)
            return None
        self._check_engines()  # after the except block, so that the failed call's memory can be released
        kind = "video" if self._is_video else "image"
        return Refusal(500, f"The {kind} could not be made. The server's log has the cause.")

    def _generate(self, batch: Sequence[SampleRequest]) -> list[Generated]:
        runner, settings, samples = self._runner, batch[0].settings, [request.sample for request in batch]
        sampling, on_gpu = settings.sampling, self._run_config.on_gpu
        self._swap_loras(settings.loras)
        if sampling.image != runner.sampling.image:
            runner = replace(runner, pipeline=for_task(runner.pipeline, sampling))
        sampling = sampling.with_(batch_size=max(len(samples), runner.batch_range[0]))
        with hooked(runner.pipeline, _Progress(batch, on_gpu)) if self._is_video else nullcontext():
            make = partial(runner.generate, samples, sampling, eight_bit=True)
            outputs, stages_ms = time_stages(runner.pipeline, make, on_gpu)
        if samples[0] is not self._probe:
            self._on_timed(stages_ms)
        return outputs

    def _notices(self, request: SampleRequest, output: Generated) -> list[Notice]:
        """Return what the client should know about how its image was made."""
        truncated = truncations(self._runner.pipeline, request.settings.sampling, request.sample)
        notices = [Notice("prompt_truncated", f"The {cut}.", cut.option) for cut in truncated]
        if output.unskipped_reason:
            notices.append(Notice("all_steps_computed", output.unskipped_reason))
        return notices

    def _check_engines(self) -> None:
        """Find out whether the engines still work. After some CUDA errors, nothing in the process does."""
        try:
            release_memory()
            self.self_test(self._runner.batch_range[0])
        except Exception as error:
            # Another process may give memory back, so a lack of it is no reason to stop.
            if not any(isinstance(cause, torch.OutOfMemoryError) for cause in (error, error.__cause__)):
                warn(f"The engines no longer work.\n{traceback.format_exc()}")
                self.broken = True

    def _swap_loras(self, loras: LoraMix) -> None:
        """Merge these adapters into the weights, in place of those that are merged now."""
        if loras == self._merged_loras:
            return
        assert self._runner.adapters
        layers = [(change, scale) for file, scale in loras for change in self._cached_lora(file)]
        try:
            self._runner.adapters.merge(layers)
        except InputError as error:
            names = " with ".join(f"{file.name!r} at a scale of {scale:g}" for file, scale in loras)
            raise _refuse_lora(
                names, error, "It is too strong, or has layers that cannot be swapped."
            ) from None
        self._merged_loras = loras

    def _read_lora(self, file: LoraFile) -> list[Change]:
        """Read an adapter's layers into memory."""
        assert self._runner.adapters
        try:
            loras = find_loras([file.path], self._runner.pipeline.components, allow_pickle=False)
            return [change for change, _ in self._runner.adapters.read(loras)]
        except InputError as error:
            likely = "It is damaged, of an unsupported kind, or for another model."
            raise _refuse_lora(repr(file.name), error, likely) from None


def size_step(pipeline: Pipeline) -> int:
    """Return the number of pixels that the pipeline's width and height must be multiples of."""
    processor = getattr(getattr(pipeline, "image_processor", None), "config", {})  # FLUX's counts its patches
    patch = getattr(getattr(pipeline, "transformer", None), "config", {}).get("patch_size")
    latent = getattr(pipeline, "vae_scale_factor", 1) * (patch if isinstance(patch, int) else 1)
    return max(latent, processor.get("vae_scale_factor", 1))


def frame_step(pipeline: Pipeline) -> int:
    """Return how many frames each of a video's latents stands for, after the first."""
    names = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio")
    return next(filter(None, (getattr(pipeline, name, None) for name in names)), 1)


def _refuse_lora(names: str, error: InputError, likely_reason: str) -> Refusal:
    """Log why adapters cannot be used, and return a refusal that names them without their folder."""
    warn(f"The adapter {names} was refused: {error}")
    return Refusal(400, f"lora {names} cannot be used. {error.reason or likely_reason}", "lora")


def _checked_pixels(output: Generated, settings: Settings) -> np.ndarray:
    """Return the image or video in 8 bits, unless it is broken, withheld, or not of the requested size."""
    if output.failure:
        raise Refusal(500, f"The model gave {output.failure}.")
    if output.blanked:
        raise Refusal(400, "The model's safety checker withheld the output.", code="content_policy_violation")
    *_, height, width, _ = output.frames.shape
    if settings.size not in (None, (width, height)):
        raise Refusal(400, f"The model rounds this size to {width}x{height}. Ask for that.", "size")
    return to_uint8(output.frames)
