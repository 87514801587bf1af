"""A variant's PSNR against the reference, on the real runtime and as `compare` computes it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from trtcmp._bundle.manifest import REFERENCE
from trtcmp._compare.gates import too_often_blanked
from trtcmp._config.sampling import Sample, batches
from trtcmp._core.device.memory import release_memory
from trtcmp._core.inputs.media import to_uint8
from trtcmp._core.metrics.pixels import measure
from trtcmp._core.pipelines.generation import Generated
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.host_pipeline import host_pipeline
from trtcmp._runtime.runner import open_runner
from trtcmp._util.console import progress, warn
from trtcmp._util.errors import StageError
from trtcmp._util.files import digest
from trtcmp._util.records import Record
from trtcmp._util.store import Stage, Store


class _Score(Record):
    psnr_db: float | None  # None if the safety checker blanked the sample in either variant
    extra_blank: int  # 1 if it blanked only the candidate's sample, and -1 if only the reference's
    engine_calls: int


_SCORE: Stage[str, _Score] = Stage("sample-scores", _Score)
# The reference's pixels, which stay in the bundle's store until the search has ended.
_REFERENCE: Stage[str, Path] = Stage("reference-pixels", Path, max_bytes=math.inf)


def scores_by_seed(
    asked: TuneRequest,
    scratch: Store,
    setting: str,
    identity: object,
    find: Callable[[], RunConfig],
    samples: Sequence[Sample],
) -> tuple[dict[int, float], int]:
    """Each seed's PSNR, and the engine calls of one sample.

    `identity` tells this variant from others. `find` gives it, and is called only if a sample is missing.

    NaN scores 0 dB. As in `compare`, a sample that the safety checker blanked on either side is left out,
    and a variant that it blanks too often fails: then the blanked samples alone count, as 0 dB.
    """
    reference = asked.spec(REFERENCE)
    setting = digest(setting, sorted(reference.files().values()))
    store, keys = Store(), {sample: digest(setting, identity, sample) for sample in samples}
    found = {sample: entry.result for sample in samples if (entry := store.find(_SCORE, keys[sample]))}
    if missing := [sample for sample in samples if sample not in found]:
        references = {s: kept for s in missing if (kept := scratch.find(_REFERENCE, digest(setting, s)))}
        for sample, output in _generated(reference, reference, [s for s in missing if s not in references]):
            if output.failure:
                raise StageError(f"The reference gives {output.failure}, at seed {sample.seed}.")
            references[sample] = scratch.add(
                _REFERENCE, digest(setting, sample), partial(_save_pixels, output)
            )
        for sample, output in _generated(find(), reference, missing):
            expected = references[sample].folder / references[sample].result
            found[sample] = store.add(_SCORE, keys[sample], partial(_score, expected, output)).result
    found = {sample: found[sample] for sample in samples}
    calls = found[samples[0]].engine_calls
    if too_often_blanked(extra := sum(score.extra_blank for score in found.values()), len(samples)):
        warn(f"The safety checker blanked {extra} more of {len(samples)} samples than the reference's: 0 dB.")
        return {sample.seed: 0.0 for sample, score in found.items() if score.extra_blank > 0}, calls
    scores = {sample.seed: score.psnr_db for sample, score in found.items() if score.psnr_db is not None}
    if not scores:
        raise StageError("The safety checker blanked every sample on one side or both. Give other --prompts.")
    return scores, calls


def _generated(
    spec: RunConfig, host: RunConfig, samples: Sequence[Sample]
) -> Iterator[tuple[Sample, Generated]]:
    """A trial's bundle is for its engines alone, so the pipeline is that of `host`."""
    if not samples:
        return
    with (
        open_runner(spec, host_pipeline(host), samples) as runner,
        progress(f"Sampling {spec.name}", len(samples)) as advance,
    ):
        for batch in batches(samples, spec.sampling.batch_size):
            yield from zip(batch, runner.generate(batch), strict=True)
            advance(len(batch))
    del runner
    release_memory()  # a build's child process and an engine each need the device to themselves


def _pixels(output: Generated) -> np.ndarray:
    """FxHxWx3."""
    return np.stack([to_uint8(frame) for frame in output.frames.reshape(-1, *output.frames.shape[-3:])])


def _save_pixels(output: Generated, folder: Path) -> Path:
    """Save a sample in `folder`, and return the file's name. A blanked one is saved as an empty array."""
    np.save(folder / "pixels.npy", np.empty(0) if output.blanked else _pixels(output))
    return Path("pixels.npy")


def _score(reference_file: Path, output: Generated, folder: Path) -> _Score:
    reference = np.load(reference_file)
    extra_blank = output.blanked - (not reference.size)
    return _Score(
        psnr_db=_psnr_db(reference, output), extra_blank=extra_blank, engine_calls=output.engine_calls or 0
    )


def _psnr_db(reference: np.ndarray, output: Generated) -> float | None:
    if output.failure:
        return 0.0
    return None if output.blanked or not reference.size else measure(reference, _pixels(output))[0]["psnr_db"]
