"""`trtcmp score`: the metrics and gates of `compare`, for images, videos or folders from any source."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath
from statistics import median
from typing import Literal, cast

import numpy as np
from pydantic import Field

from trtcmp._compare.gates import Thresholds, left_open, thresholds
from trtcmp._compare.judge import judge_quality
from trtcmp._compare.scoring import Scoring, check_scoring, score_frames, size
from trtcmp._config.commands import ScoreConfig
from trtcmp._core.inputs.media import (
    KEY_FRAMES_SUFFIX,
    check_video_size,
    frame_files,
    is_media,
    list_folder,
    read_frames,
    read_image,
)
from trtcmp._core.metrics.damage import layout_distance
from trtcmp._core.metrics.schema import FORMAT_VERSION, Gate, SampleResult, Summary
from trtcmp._util.console import progress
from trtcmp._util.errors import InputError, some
from trtcmp._util.records import Record

_NEXT_FRAME_LAYOUT = 0.35  # the layout distance within which two images can be frames of one shot
_FRAMES_LOOKED_AT = 6

Names = Mapping[str, Path]  # one folder's samples, by their paths within its folder


@dataclass(frozen=True)
class Match:
    """A sample's name and its files. One is None if it could not be paired, and `problem` says why."""

    name: str
    reference: Path | None
    candidate: Path | None
    problem: str | None = None


def pair_folders(reference: Path, candidate: Path, *, videos: bool) -> tuple[list[Match], list[str]]:
    """Pair the samples of two folders, and note what was paired loosely or is no sample.

    With `videos`, each subfolder of images is a video's frames. Without, only one that looks like that is.
    """
    roots = reference, candidate
    trees = [dict(_walk(root, root, other, ())) for root, other in (roots, roots[::-1])]
    clips = {
        name
        for tree in trees
        for name, path in tree.items()
        if path.is_dir() and _holds_only_frames(path) and (videos or _is_video(name, path, trees))
    }
    (references, reference_rest), (candidates, candidate_rest) = (_samples(tree, clips) for tree in trees)
    for root, samples in zip(roots, (references, candidates), strict=True):
        if not samples:
            raise InputError(
                f"{root} holds no images or videos. Expected files such as 0000.png or clip.mp4."
            )
    partners = _partners(references, candidates)
    if not partners:
        raise InputError(
            f"No name is in both folders: {reference} has {next(iter(references))!r} and {candidate} has "
            f"{next(iter(candidates))!r}. Samples are paired by name; for two videos' frames, add --frames."
        )
    matches = _matches(references, candidates, partners, roots)
    notes = []
    if loose := [(a, b) for a, b in partners.items() if _stem(a, references[a]) != _stem(b, candidates[b])]:
        notes.append(f"Paired by similar names: {some([f'{a} with {b}' for a, b in loose])}.")
    if clips:
        notes.append(f"Read as the frames of a video: {some(sorted(clips))}.")
    if rest := [*reference_rest, *candidate_rest]:
        notes.append(f"Not read, being hidden or no image or video: {some(list(map(str, rest)))}.")
    return matches, notes


def is_saved_video(folder: Path) -> bool:
    """Tell whether trtcmp wrote this folder, as a video's frames."""
    return Path(f"{folder.resolve()}{KEY_FRAMES_SUFFIX}").exists()


def _walk(folder: Path, root: Path, other_root: Path, above: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
    """Yield each file and folder, but do not enter a hidden folder, the other root, or a link back up."""
    above = (*above, folder.resolve())
    for path in list_folder(folder, hidden=True):
        if path.is_dir() and path.resolve() in (*above, other_root.resolve()):
            continue
        yield unicodedata.normalize("NFC", path.relative_to(root).as_posix()), path  # macOS splits accents
        if path.is_dir() and not path.name.startswith("."):
            yield from _walk(path, root, other_root, above)


def beside_frames(folder: Path) -> list[str]:
    """Return what reading the folder as one video's frames would leave out."""
    frames = set(frame_files(folder))
    others = (path for path in list_folder(folder) if path not in frames)
    return [path.name for path in others if path.is_dir() or is_media(path)]


def _holds_only_frames(folder: Path) -> bool:
    return not folder.name.startswith(".") and bool(frame_files(folder)) and not beside_frames(folder)


def _is_video(name: str, folder: Path, trees: Sequence[Names]) -> bool:
    """Take a folder for a video if an MP4 has its name, or its images are numbered in a row and alike."""
    if is_saved_video(folder) or any(f"{name}.mp4" in tree for tree in trees):
        return True
    files = frame_files(folder)
    numbers = _distinctive([path.stem for path in files])
    if len(files) < 2 or not all(len(words) == 1 and isinstance(words[0], int) for words in numbers):
        return False
    if numbers != [(int(numbers[0][0]) + step,) for step in range(len(files))]:
        return False
    try:
        pairs = pairwise(map(read_image, files[:_FRAMES_LOOKED_AT]))
        steps = [layout_distance(a, b) if a.shape == b.shape else None for a, b in pairs]
    except InputError:  # as a sample of its own, that file fails with the reason
        return False
    return None not in steps and median(step or 0 for step in steps) < _NEXT_FRAME_LAYOUT


def _samples(tree: Names, clips: set[str]) -> tuple[dict[str, Path], list[Path]]:
    """Split a folder's contents into its samples and the files that are none."""
    clips = {name for name in clips if name in tree and _holds_only_frames(tree[name])}
    # An MP4 or a key-frame strip beside its frames is only a preview of them.
    previews = {name + suffix for name in clips for suffix in (".mp4", KEY_FRAMES_SUFFIX)}
    samples, rest = {}, []
    for name, path in tree.items():
        if path.name.startswith("."):
            if path.name != ".DS_Store" and not path.name.startswith("._"):  # macOS leaves these everywhere
                rest.append(path)
        elif name in clips:
            samples[name] = path
        elif path.is_dir() or name in previews:
            continue
        elif not is_media(path):
            rest.append(path)
        elif name.rpartition("/")[0] not in clips:
            samples[name] = path
    return samples, rest


def _stem(name: str, path: Path) -> str:
    suffix = PurePosixPath(name).suffix
    return name if path.is_dir() or suffix[1:].isdecimal() else name.removesuffix(suffix)


def _words(text: str) -> tuple[str | int, ...]:
    """Return what a person reads in a name, which is neither case, punctuation nor leading zeros."""
    return tuple(
        int(word) if word.isdecimal() else word for word in re.findall(r"\d+|[^\W\d_]+", text.casefold())
    )


def _distinctive(stems: Sequence[str]) -> list[tuple[str | int, ...]]:
    """Return the names' words, less those that all of them start or end with: fp8_0001_ gives (1,)."""
    words = list(map(_words, stems))
    if len(words) < 2:
        return words
    for _ in ("start", "end"):
        shared = len(os.path.commonprefix([list(map(str, name)) for name in words]))  # noqa: RUF071
        words = [name[shared:][::-1] for name in words]
    return words


# From the strictest way to read a list of names to the loosest. Each gives a key for every name.
_READINGS: tuple[Callable[[list[str]], Sequence[Hashable]], ...] = (
    lambda stems: stems,
    lambda stems: [_words(stem) for stem in stems],
    lambda stems: [_words(stem.rpartition("/")[2]) for stem in stems],
    _distinctive,
)


def _partners(references: Names, candidates: Names) -> dict[str, str]:
    """Pair names by the first reading under which just one unpaired name in each folder has the same key."""
    partners = {name: name for name in references if name in candidates}
    for reading in _READINGS:
        by_key: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for place, (samples, paired) in enumerate(
            ((references, set(partners)), (candidates, set(partners.values())))
        ):
            names = [name for name in samples if name not in paired]
            for name, key in zip(names, reading([_stem(name, samples[name]) for name in names]), strict=True):
                by_key[key][place].append(name)
        partners |= {a[0]: b[0] for key, (a, b) in by_key.items() if key and len(a) == len(b) == 1}
    return partners


def _matches(
    references: Names, candidates: Names, partners: Mapping[str, str], roots: tuple[Path, Path]
) -> list[Match]:
    """List the pairs in the reference's order, and then the candidate's extra samples."""
    by_stem: tuple[dict[str, list[str]], ...] = (defaultdict(list), defaultdict(list))
    for samples, names in zip((references, candidates), by_stem, strict=True):
        for name, path in samples.items():
            names[_stem(name, path)].append(name)

    def match(name: str, reference: Path | None, candidate: Path | None) -> Match:
        here, other = (0, 1) if reference else (1, 0)
        stem = _stem(name, (references, candidates)[here][name])
        problem = None
        if not (reference and candidate):
            problem = f"it is missing from {roots[other]}"
            if rivals := by_stem[other].get(stem):
                problem = f"it cannot be paired: {some(by_stem[here][stem])} would share {some(rivals)}"
        return Match(stem if len(by_stem[here][stem]) == 1 else name, reference, candidate, problem)

    taken = set(partners.values())
    matches = [match(name, path, candidates.get(partners.get(name, ""))) for name, path in references.items()]
    return matches + [match(name, None, path) for name, path in candidates.items() if name not in taken]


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
    """The result of `score`, as --json prints it."""

    format_version: int = FORMAT_VERSION
    verdict: Literal["pass", "fail"]
    reason: str
    gate: str
    metrics: dict[str, Summary | None]
    metrics_reason: str | None
    samples: tuple[Pair, ...]
    gates: tuple[Gate, ...]
    notes: tuple[str, ...] = ()


def start_scoring(config: ScoreConfig) -> Score:
    """Score what `config` names, under its gate and limits."""
    limits = thresholds(**config.model_dump(include={*Thresholds.model_fields}))
    scoring = Scoring.parse(config.model_dump(include={*Scoring.model_fields}), "Scoring")
    return score(Path(config.reference), Path(config.candidate), limits, scoring, config.frames)


def score(
    reference: Path, candidate: Path, limits: Thresholds, scoring: Scoring, frames: bool = False
) -> Score:
    """Score two files, or two folders of samples paired by name. With `frames`, a folder is one video."""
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
    expected, actual = _read_both(reference, candidate)
    if expected.shape != actual.shape:
        raise InputError(
            f"{reference} is {size(expected)}, but {candidate} is {size(actual)}. They must have one size: "
            "scaling would add an error of its own."
        )
    check_scoring(scoring)
    return score_frames(_pair(0, Match(candidate.name, reference, candidate)), expected, actual, scoring)


def _score_all(matches: list[Match], scoring: Scoring) -> list[Pair]:
    """Score every pair. One bad file fails its own sample, and the others are still scored."""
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
    reference_file, file = (
        _printable(str(path)) if path else None for path in (match.reference, match.candidate)
    )
    return Pair(
        index=index, name=_printable(match.name), reference_file=reference_file, file=file, metrics=None
    )


def _printable(name: str) -> str:
    """Replace what is not UTF-8 in a file's name, since JSON cannot hold it."""
    return name.encode(errors="replace").decode()
