"""Making the waiting images, a batch at a time, on the one thread that touches the engines."""

import inspect
import re
import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.device.memory import release_memory
from trtcmp._core.inputs.media import to_uint8
from trtcmp._core.loaders.lora import Change
from trtcmp._core.loaders.lora_files import find_loras
from trtcmp._core.pipelines.generation import Generated, sampling_arguments
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._core.pipelines.tasks import for_task
from trtcmp._leaves.server.queue import ImageRequest
from trtcmp._leaves.server.requests import BROKEN, Chosen, Fields, Refusal, Settings
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.runner import Runner
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, StageError

_MISTAKES = (InputError, ValueError, IndexError)  # diffusers' checks, and a schedule that is too long
_KEPT_ADAPTERS = 16  # in the host's memory


class BatchWorker:
    def __init__(self, runner: Runner, spec: RunConfig, probe: Sample) -> None:
        """`probe` is a sample to try the engines on."""
        self.runner, self._spec, self._probe = runner, spec, probe
        self.broken = False  # whether a failure has left the engines unusable
        self._lora: Chosen | None = None
        self._read = lru_cache(_KEPT_ADAPTERS)(self._read_lora)

    def try_out(self, count: int) -> None:
        """Make a batch with the server's own settings, which nobody sees."""
        first, *_ = self.make(Settings(self._spec.sampling, None, False), [self._probe] * count)
        if first.failure:
            raise StageError(f"{self._spec.name} gave {first.failure}. See `trtcmp compare --layers`.")

    def make(self, settings: Settings, samples: Sequence[Sample]) -> list[Generated]:
        runner, sampling = self.runner, settings.sampling
        if settings.lora != self._lora:
            self._swap(settings.lora)
        if sampling.image != runner.sampling.image:
            runner = replace(runner, pipeline=for_task(runner.pipeline, sampling))
            _check_strength(runner.pipeline, sampling)
        return runner.generate(samples, sampling.with_(batch_size=max(len(samples), runner.batch_range[0])))

    def answer(self, batch: Sequence[ImageRequest]) -> None:
        """If a batch fails, each of its images is tried alone, so that only the one at fault gets none."""
        refusal = self._attempt(batch)
        if refusal is None:
            return
        if len(batch) > 1 and not self.broken:
            for wanted in batch:
                self.answer([wanted])
        else:
            for wanted in batch:
                wanted.pixels.set_exception(refusal)

    def _attempt(self, batch: Sequence[ImageRequest]) -> Refusal | None:
        """Give each image its pixels, or return why none got any."""
        if self.broken:
            return Refusal(503, BROKEN)
        settings = batch[0].settings
        try:
            made = [_pixels(each, settings) for each in self.make(settings, [each.sample for each in batch])]
        except Refusal as refusal:  # copied, since its traceback would keep the call's tensors alive
            return Refusal(refusal.status, str(refusal), refusal.param, refusal.code)
        except _MISTAKES as mistake:
            return _bad_request(self._without_paths(str(mistake)[:1000]))
        except Exception:
            warn(f"A batch failed.\n{traceback.format_exc()}")
        else:
            for wanted, pixels in zip(batch, made, strict=True):
                wanted.pixels.set_result(pixels)
            return None
        self._recover()
        return Refusal(500, "The image could not be made. The server's log has the cause.")

    def _recover(self) -> None:
        """Find out whether the engines still work. After some CUDA errors, nothing in the process does."""
        try:
            release_memory()
            self.try_out(self.runner.batch_range[0])
        except Exception as error:
            # Another process may give memory back, so a lack of it is no reason to stop.
            if not any(isinstance(cause, torch.OutOfMemoryError) for cause in (error, error.__cause__)):
                warn(f"The engines no longer work.\n{traceback.format_exc()}")
                self.broken = True

    def _without_paths(self, message: str) -> str:
        """A client learns the names of the server's files at most, and never where they are."""
        root = re.escape(str(self._spec.bundle.root))
        message = re.sub(rf"(?<=\b(?:in|of) ){root}(?![\w/])|(?<![\w/]){root}(?=/)", "the bundle", message)
        return re.sub(r"(?<![\w/])/(?:[^/\n:,]+/)+", "", message)

    def _swap(self, lora: Chosen | None) -> None:
        assert self.runner.adapters
        if lora is None:
            self.runner.adapters.merge(())
        else:
            try:
                self.runner.adapters.merge(
                    [(each, lora.scale) for each in self._read(lora.path, lora.version)]
                )
            except InputError as error:
                raise Refusal(400, self._without_paths(str(error)).removeprefix("--"), "lora") from None
        self._lora = lora

    def _read_lora(self, path: Path, version: object) -> list[Change]:
        assert self.runner.adapters
        loras = find_loras([path], self.runner.pipeline.components, allow_pickle=False)
        return [change for change, _ in self.runner.adapters.read(loras)]


def _check_strength(pipeline: Pipeline, sampling: Sampling) -> None:
    """An edit takes that share of the steps, and some pipelines do not notice if none is left."""
    defaults = {name: each.default for name, each in inspect.signature(pipeline.__call__).parameters.items()}
    plain, extra = sampling_arguments(sampling)
    strength, steps = map((defaults | plain | extra).get, ("strength", "num_inference_steps"))
    if strength and steps and strength * steps < 1:
        raise Refusal(
            400, f"A strength of {strength:g} leaves none of {steps} steps. Raise either.", "strength"
        )


def _pixels(generated: Generated, settings: Settings) -> np.ndarray:
    if generated.failure:
        raise Refusal(500, f"The model gave {generated.failure}.")
    if generated.blanked:
        raise Refusal(400, "The model's safety checker withheld the image.", code="content_policy_violation")
    height, width, _ = generated.frames.shape
    if settings.size not in (None, (width, height)):
        raise Refusal(400, f"The model rounds this size to {width}x{height}. Ask for that.", "size")
    return to_uint8(generated.frames)


def _bad_request(message: str) -> Refusal:
    """The message of a mistake, in the terms of a request's fields."""
    text = re.sub(r",[^,]*: trtcmp .*", ".", message)  # a command is for the server's owner
    text = re.sub(r"(?<!\S)--(\w[\w-]*)", lambda flag: flag[1].replace("-", "_"), text)
    named = re.search(
        rf"\b({'|'.join(name for name in Fields.model_fields if '_' in name)}|strength)\b", text
    )
    return Refusal(400, f"The model cannot run with these fields: {text}", named[0] if named else None)
