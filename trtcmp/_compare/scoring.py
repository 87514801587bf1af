"""Scores one sample against its reference, or says why the two cannot be compared."""

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Self, TypeVar

import numpy as np
from pydantic import Field, field_validator

from trtcmp._config.sampling import Sampling
from trtcmp._core.inputs.media import read_frames
from trtcmp._core.metrics import perceptual
from trtcmp._core.metrics.damage import INVISIBLE_RMSE, trait_changes
from trtcmp._core.metrics.likeness import pixel_likeness
from trtcmp._core.metrics.pixels import measure
from trtcmp._core.metrics.ruin import find_ruin
from trtcmp._core.metrics.schema import Output, SampleResult
from trtcmp._util.errors import InputError, choose
from trtcmp._util.records import Record

_BLANK_LEVELS = 1  # a frame is blank if no channel spans more than this
_CONTENT_LEVELS = 32  # and surely shows something if one spans this

_Result = TypeVar("_Result", bound=SampleResult)


class Scoring(Record):
    """What is measured beside the pixel metrics, and how the frames are to be read."""

    views: int = Field(default=1, ge=1)
    perceptual: tuple[str, ...] = ()
    inpainted: bool = False

    @field_validator("perceptual", mode="before")
    @classmethod
    def _known_networks(cls, names: str | Iterable[str] | None) -> tuple[str, ...]:
        return choose_all("perceptual metric", names, perceptual.NETWORKS)

    def with_networks(self, names: Iterable[str]) -> Self:
        return self.with_(perceptual=tuple(dict.fromkeys((*self.perceptual, *names))))


def choose_all(what: str, names: str | Iterable[str] | None, known: Iterable[str]) -> tuple[str, ...]:
    """Return the names in "a,b" or ["a", "b,c"], once each, and refuse any that is not known."""
    text = names if isinstance(names, str) else ",".join(names or ())
    return tuple(dict.fromkeys(choose(what, name, known) for name in text.split(",") if name.strip()))


def check_scoring(scoring: Scoring, sampling: Sampling | None = None) -> None:
    """Fail now if a metric cannot be computed. Sizes are checked where `sampling` has them."""
    if sampling and sampling.num_frames:
        check_views(scoring.views, sampling.num_frames)
    for name in scoring.perceptual:
        if sampling and sampling.height and sampling.width:
            perceptual.check_size(name, sampling.height, sampling.width)
        perceptual.load(name)


def check_views(views: int, frames: int) -> None:
    if frames % views:
        actual = "these are images" if frames == 1 else f"there are {frames} frames"
        raise InputError(
            f"--views {views} needs a video whose frames divide into {views} views, but {actual}."
        )


def judge_sample(run: Path, reference: Output | None, output: Output, scoring: Scoring) -> SampleResult:
    """Read and score one pair. A fault in either fails it; a safety checker's blanking only sets it aside."""
    reference_file = reference.file if reference else None
    result = SampleResult(**output.model_dump(), reference_file=reference_file, metrics=None)
    if output.failure:
        return result
    if reference is None:
        return result.with_(failure="the reference's output is missing")
    if reference.failure:
        return result.with_(failure=f"the reference failed: {reference.failure}")
    if (reference.seed, reference.prompt) != (output.seed, output.prompt):
        return result.with_(failure="the reference was made from another seed or prompt")
    frames = []
    for description, made in (("the reference's output", reference), ("the output", output)):
        if made.blanked:
            continue
        if made.file is None:
            return result.with_(failure=f"{description} is missing")
        try:
            frames.append(read_frames(run / made.file))
        except InputError as error:
            return result.with_(failure=f"{description} is missing or damaged: {error}")
    if reference.blanked or output.blanked:
        return result.with_(blanked=True)
    return score_frames(result, frames[0], frames[1], scoring)


def score_frames(result: _Result, reference: np.ndarray, candidate: np.ndarray, scoring: Scoring) -> _Result:
    """Return `result` with the metrics of two FxHxWx3 arrays, or with the reason that they have none."""
    if reference.shape != candidate.shape:
        return result.with_(
            failure=f"the output is {size(candidate)}, but the reference is {size(reference)}"
        )
    check_views(scoring.views, len(reference))
    if failure := _blank(reference, candidate):
        return result.with_(failure=failure)
    metrics, worst_frame = measure(reference, candidate, scoring.views)
    for name in scoring.perceptual:
        metrics[name] = fmean(map(perceptual.load(name), reference, candidate))
    ruin, ruined_frame = find_ruin(reference, candidate, scoring.inpainted) or (None, worst_frame)
    visible = (metrics["rmse"] or 0) >= INVISIBLE_RMSE
    worst_psnr_db = metrics.get("worst_frame.psnr_db", metrics["psnr_db"]) or 0
    return result.with_(
        metrics=metrics,
        ruin=ruin,
        worst_frame=None if worst_frame is None else ruined_frame,
        changes=trait_changes(reference, candidate, scoring.views) if visible else {},
        likeness=None if ruin else pixel_likeness(reference, candidate, worst_psnr_db),
    )


def size(frames: np.ndarray) -> str:
    count, height, width, _ = frames.shape
    return f"{width}x{height}" if count == 1 else f"{count} frames of {width}x{height}"


def _blank(reference: np.ndarray, candidate: np.ndarray) -> str | None:
    """Say which output is blank, if any. NaN usually gives one flat colour, and two of those would match."""
    reference_spans, candidate_spans = _spans(reference), _spans(candidate)
    if reference_spans.max() <= _BLANK_LEVELS:
        return (
            "both outputs are blank"
            if candidate_spans.max() <= _BLANK_LEVELS
            else "the reference's output is blank"
        )
    if candidate_spans.max() <= _BLANK_LEVELS:
        return "the output is blank"
    lost = (candidate_spans <= _BLANK_LEVELS) & (
        reference_spans >= _CONTENT_LEVELS
    )  # a fade that both share is no fault
    return f"frame {lost.argmax()} of the output is blank" if lost.any() else None


def _spans(frames: np.ndarray) -> np.ndarray:
    """Return, for each frame, the most levels that any of its channels spans."""
    return np.array([max(np.ptp(frame[..., channel]) for channel in range(3)) for frame in frames])
