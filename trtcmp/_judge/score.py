"""The metrics and gates of `compare`, for images, videos or folders that anything made."""

from pathlib import Path
from typing import Literal, cast

import numpy as np
from pydantic import Field

from trtcmp._core.console import progress
from trtcmp._core.errors import InputError, some
from trtcmp._core.records import Record
from trtcmp._inputs.media import (
    KEY_FRAMES_SUFFIX,
    check_video_size,
    frame_files,
    read_frames,
)
from trtcmp._judge.gates import Thresholds, left_open
from trtcmp._judge.pairing import Match, beside_frames, is_saved_video, pair_folders
from trtcmp._judge.quality import judge_quality
from trtcmp._judge.samples import Scoring, check_scoring, score_frames, size
from trtcmp._judge.schema import FORMAT_VERSION, Gate, SampleResult, Summary


class Pair(SampleResult):
    """A sample that is known by its file name. How it was made is not known."""

    name: str
    seed: int = Field(default=0, exclude=True)
    prompt: str | None = Field(default=None, exclude=True)
    negative_prompt: str | None = Field(default=None, exclude=True)
    blanked: bool = Field(default=False, exclude=True)

    @property
    def title(self) -> str:
        return self.file or self.name


class Score(Record):
    format_version: int = FORMAT_VERSION
    verdict: Literal["pass", "fail"]
    reason: str
    gate: str
    metrics: dict[str, Summary | None]
    metrics_reason: str | None
    samples: tuple[Pair, ...]
    gates: tuple[Gate, ...]
    notes: tuple[str, ...] = ()


def score(
    reference: Path, candidate: Path, limits: Thresholds, scoring: Scoring, frames: bool = False
) -> Score:
    """Two folders are sets of samples, paired by name; with `frames`, a folder of images is one video."""
    reference, candidate = reference.expanduser(), candidate.expanduser()
    for path in (reference, candidate):
        if not path.exists():
            raise InputError(f"{path} does not exist. Expected an image, a video, or a folder of them.")
    if frames and not (reference.is_dir() or candidate.is_dir()):
        raise InputError(f"--frames is for folders, but {reference} and {candidate} are files. Leave it out.")
    scoring = scoring.with_networks(limits.networks)
    videos = frames or scoring.views > 1  # views are parts of a video, so stills can only be its frames
    notes: list[str] = []
    if any(_is_one_sample(path, videos) for path in (reference, candidate)):
        matches = [Match(candidate.name, reference, candidate)]
        samples = [_score_one(reference, candidate, scoring)]
    else:
        matches, notes = pair_folders(reference, candidate, videos=videos)
        samples = _score_all(matches, scoring)

    def reread(sample: SampleResult, of_reference: bool) -> np.ndarray:
        match = matches[sample.index]
        return read_frames(str(match.reference if of_reference else match.candidate))

    quality = judge_quality(samples, limits, reread)
    failed = [gate.name for gate in quality.gates if gate.status == "fail"]
    unmeasured = left_open(quality.gates)
    passed = f"Every measured gate passed.{unmeasured}" if unmeasured else "Every gate passed."
    return Score(
        verdict="fail" if failed else "pass",
        reason=f"Failed gates: {', '.join(failed)}." if failed else passed,
        gate=limits.name,
        metrics=quality.metrics,
        metrics_reason=quality.metrics_reason,
        samples=cast(tuple[Pair, ...], quality.samples),
        gates=quality.gates,
        notes=tuple(map(_printable, notes)),
    )


def _is_one_sample(path: Path, videos: bool) -> bool:
    if not path.is_dir() or is_saved_video(path):
        return True
    return videos and any(not file.name.endswith(KEY_FRAMES_SUFFIX) for file in frame_files(path))


def _score_one(reference: Path, candidate: Path, scoring: Scoring) -> Pair:
    for path in (reference, candidate):
        if path.is_dir() and (others := beside_frames(path)):
            raise InputError(
                f"{path} would be read as one video's frames, but it also holds {some(others)}. "
                "Give two files, two folders of frames, or two folders of samples."
            )
    ours, theirs = _read_both(reference, candidate)
    if ours.shape != theirs.shape:
        raise InputError(
            f"{reference} is {size(ours)}, but {candidate} is {size(theirs)}. They must have one size: "
            "scaling would add an error of its own."
        )
    check_scoring(scoring)
    return score_frames(_pair(0, Match(candidate.name, reference, candidate)), ours, theirs, scoring)


def _score_all(matches: list[Match], scoring: Scoring) -> list[Pair]:
    """One bad file fails its own sample, and the others are still scored."""
    check_scoring(scoring)
    samples = []
    with progress("Scoring", len(matches)) as advance:
        for index, match in enumerate(matches):
            samples.append(_score_match(_pair(index, match), match, scoring))
            advance(1)
    return samples


def _score_match(pair: Pair, match: Match, scoring: Scoring) -> Pair:
    if not (match.reference and match.candidate):
        return pair.with_(failure=_printable(str(match.problem)))
    try:
        both = _read_both(match.reference, match.candidate)
    except InputError as error:
        return pair.with_(failure=_printable(str(error)))
    return score_frames(pair, *both, scoring)


def _read_both(reference: Path, candidate: Path) -> tuple[np.ndarray, np.ndarray]:
    check_video_size(candidate)  # now, or the reference would be decoded for nothing
    return read_frames(reference), read_frames(candidate)


def _pair(index: int, match: Match) -> Pair:
    ours, theirs = (_printable(str(path)) if path else None for path in (match.reference, match.candidate))
    return Pair(index=index, name=_printable(match.name), reference_file=ours, file=theirs, metrics=None)


def _printable(name: str) -> str:
    """A file's name need not be UTF-8, but JSON must."""
    return name.encode(errors="replace").decode()
