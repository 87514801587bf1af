"""Making the waiting images, a batch at a time, on the one thread that touches the engines."""

import inspect
import re
import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from trtcmp._core.console import warn
from trtcmp._core.errors import InputError
from trtcmp._inputs.media import to_uint8
from trtcmp._inputs.sampling import Sample, Sampling
from trtcmp._pipelines.running import Generated, sampling_arguments
from trtcmp._pipelines.tasks import for_task
from trtcmp._runner.runner import Runner
from trtcmp._serve.errors import Refusal
from trtcmp._serve.fields import Fields, Settings
from trtcmp._serve.loras import Chosen
from trtcmp._serve.waiting import Wanted
from trtcmp._sources.adapter_files import find_loras
from trtcmp._sources.lora import Change

_MISTAKES = (InputError, ValueError, IndexError)  # diffusers' checks, and a schedule that is too long
_KEPT_ADAPTERS = 16  # in the host's memory


class Worker:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._lora: Chosen | None = None
        self._read = lru_cache(_KEPT_ADAPTERS)(self._read_lora)

    def make(self, settings: Settings, samples: Sequence[Sample]) -> list[Generated]:
        runner, sampling = self.runner, settings.sampling
        if settings.lora != self._lora:
            self._swap(settings.lora)
        if sampling.image != runner.sampling.image:
            runner = replace(runner, pipeline=for_task(runner.pipeline, sampling))
            _check_strength(runner.pipeline, sampling)
        return runner.generate(samples, sampling.with_(batch_size=max(len(samples), runner.batch_range[0])))

    def answer(self, batch: Sequence[Wanted]) -> None:
        """If a batch fails, each of its images is tried alone, so that only the one at fault gets none."""
        settings = batch[0].settings
        try:
            made = [_pixels(each, settings) for each in self.make(settings, [each.sample for each in batch])]
        except Exception as error:
            refusal = _refusal(error)
        else:
            for wanted, pixels in zip(batch, made, strict=True):
                wanted.pixels.set_result(pixels)
            return
        if len(batch) == 1:
            batch[0].pixels.set_exception(refusal)
        for wanted in batch if len(batch) > 1 else ():
            self.answer([wanted])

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
                raise Refusal(
                    400, str(error).replace(f"{lora.path.parent}/", "").removeprefix("--"), "lora"
                ) from None
        self._lora = lora

    def _read_lora(self, path: Path, version: object) -> list[Change]:
        assert self.runner.adapters
        loras = find_loras(path, self.runner.pipeline.components, allow_pickle=False)
        return [change for change, _ in self.runner.adapters.read(loras)]


def _check_strength(pipeline: Any, sampling: Sampling) -> None:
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


def _refusal(error: Exception) -> Refusal:
    """With no traceback, which would keep the call's tensors alive. Only the log has a failure's cause."""
    if isinstance(error, Refusal):
        return Refusal(error.status, str(error), error.param, error.code)
    if not isinstance(error, _MISTAKES):
        warn("A batch failed.\n" + "".join(traceback.format_exception(error)))
        return Refusal(500, "The image could not be made. The server's log has the cause.")
    text = re.sub(r",[^,]*: trtcmp .*", ".", str(error)[:1000])  # a command is for the server's owner
    text = re.sub(r"(?<!\S)--(\w[\w-]*)", lambda flag: flag[1].replace("-", "_"), text)
    named = re.search(
        rf"\b({'|'.join(name for name in Fields.model_fields if '_' in name)}|strength)\b", text
    )
    return Refusal(400, f"The model cannot run with these fields: {text}", named[0] if named else None)
