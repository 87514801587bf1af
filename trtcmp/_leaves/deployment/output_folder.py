"""The folder in which `generate` writes: which of its files may be overwritten, and which are removed."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from trtcmp._config.sampling import Sample, Sampling, flag
from trtcmp._core.inputs.media import KEY_FRAMES_SUFFIX
from trtcmp._util.errors import InputError
from trtcmp._util.files import PARTIAL, digest, require_writable, write_text

RECORD = "generation.json"
# While a run is unfinished, this file has a digest of each of its samples, in order.
_UNFINISHED = ".generation-unfinished"
_VIDEO_SUFFIXES = ("", ".mp4", KEY_FRAMES_SUFFIX)  # the first is its folder of frames
_SUFFIXES = (".png", *_VIDEO_SUFFIXES)


class OutputFolder:
    """Checks the folder when it is made, and changes nothing in it until `start`.

    Without `force`, a file is overwritten only if an interrupted run wrote it for the same sample.
    """

    def __init__(self, root: Path, samples: Sequence[Sample], sampling: Sampling, *, force: bool) -> None:
        if os.path.isfile(root):  # noqa: PTH113 (which survives any name)
            raise InputError(f"{root} is a file. Give --out a folder.", option="out")
        require_writable(root, "--out")
        self._root, self._digests = root, [digest(sample) for sample in samples]
        unfinished = (root / _UNFINISHED).read_text(errors="replace") if (root / _UNFINISHED).exists() else ""
        interrupted = dict(enumerate(unfinished.split()))
        repeated = {index for index, key in enumerate(self._digests) if interrupted.get(index) == key}
        taken = [root / RECORD] * (root / RECORD).exists()
        taken += [
            path for sample in samples if sample.index not in repeated for path in self._of(sample.index)
        ]
        if taken and not force:
            raise InputError(
                f"{min(taken)} exists. Give --out another folder, or pass --force to overwrite it.",
                option="out",
            )
        self._earlier = [path for index in (interrupted if force else repeated) for path in self._of(index)]
        self._earlier += self._recorded()
        at_risk = {path.resolve() for path in (*taken, *self._earlier)}
        for name, path in sampling.files().items():
            if at_risk & {path.resolve(), path.resolve().parent}:
                raise InputError(
                    f"{flag(name.rstrip('_0123456789'))} is {path}, which this command would overwrite. "
                    "Give --out another folder.",
                    option="out",
                )

    def stem(self, index: int) -> Path:
        """Return the path of a sample's output, without a suffix."""
        return self._root / f"{index:04}"

    def start(self) -> None:
        """Remove the earlier run's outputs, and mark the folder as holding an unfinished run."""
        for path in (*self._earlier, *self._root.glob(f"{PARTIAL}*-[0-9][0-9][0-9][0-9]*.*")):
            if path.is_symlink() or not path.is_dir():
                path.unlink(missing_ok=True)
                continue
            for frame in path.glob("[0-9][0-9][0-9][0-9].png"):
                frame.unlink()
            with suppress(OSError):  # the user has put other files in it
                path.rmdir()
        write_text(self._root / _UNFINISHED, "\n".join(self._digests))
        (self._root / RECORD).unlink(missing_ok=True)

    def finish(self, record: str) -> None:
        write_text(self._root / RECORD, record)
        (self._root / _UNFINISHED).unlink(missing_ok=True)

    def _of(self, index: int, suffixes: Sequence[str] = _SUFFIXES) -> list[Path]:
        """List the files that have the names of a sample's outputs."""
        paths = (Path(f"{self.stem(index)}{suffix}") for suffix in suffixes)
        return list(filter(os.path.lexists, paths))

    def _recorded(self) -> Iterator[Path]:
        """Yield the outputs that the folder's record lists. A damaged record lists none."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            for output in json.loads((self._root / RECORD).read_bytes())["samples"]:
                if output["file"]:
                    is_video = output["file"] == self.stem(index := int(output["index"])).name
                    yield from self._of(index, _VIDEO_SUFFIXES if is_video else (".png",))
