"""Measures a variant's PSNR against the reference, on the real runtime and as `compare` computes it."""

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
    request: TuneRequest,
    scratch: Store,
    setting: str,
    identity: object,
    get_run_config: Callable[[], RunConfig],
    samples: Sequence[Sample],
) -> tuple[dict[int, float], int]:
    """Return each seed's PSNR, and the number of engine calls for one sample.

    Scores are cached under `setting`, which covers the whole search, and `identity`, which tells this variant
    from the others. `get_run_config` may have to build the variant, so it is called only if a score is
    missing.

    NaN scores 0 dB. As in `compare`, a sample that the safety checker blanked in either variant is left out.
    A variant that it blanks too often fails: then the blanked samples alone count, as 0 dB.
    """
    reference = request.spec(REFERENCE)
    setting = digest(setting, sorted(reference.files().values()))
    store, keys = Store(), {sample: digest(setting, identity, sample) for sample in samples}
    results = {sample: entry.result for sample in samples if (entry := store.find(_SCORE, keys[sample]))}
    if missing := [sample for sample in samples if sample not in results]:
        pixel_keys = {sample: digest(setting, sample) for sample in missing}
        pixels = {
            sample: saved for sample in missing if (saved := scratch.find(_REFERENCE, pixel_keys[sample]))
        }
        unsampled = [sample for sample in missing if sample not in pixels]
        for sample, output in _generated(reference, reference, unsampled):
            if output.failure:
                raise StageError(f"The reference gives {output.failure}, at seed {sample.seed}.")
            pixels[sample] = scratch.add(_REFERENCE, pixel_keys[sample], partial(_save_pixels, output))
        for sample, output in _generated(get_run_config(), reference, missing):
            expected = pixels[sample].folder / pixels[sample].result
            results[sample] = store.add(_SCORE, keys[sample], partial(_score, expected, output)).result
    results = {sample: results[sample] for sample in samples}
    calls = results[samples[0]].engine_calls
    if too_often_blanked(extra := sum(score.extra_blank for score in results.values()), len(samples)):
        warn(f"The safety checker blanked {extra} more of {len(samples)} samples than the reference's: 0 dB.")
        return {sample.seed: 0.0 for sample, score in results.items() if score.extra_blank > 0}, calls
    scores = {sample.seed: score.psnr_db for sample, score in results.items() if score.psnr_db is not None}
    if not scores:
        raise StageError("The safety checker blanked every sample. Give other --prompts.")
    return scores, calls


def _generated(
    run_config: RunConfig, host: RunConfig, samples: Sequence[Sample]
) -> Iterator[tuple[Sample, Generated]]:
    """Generate samples with the engines of `run_config`, in the pipeline that `host` loads."""
    if not samples:
        return
    with (
        open_runner(run_config, host_pipeline(host), samples) as runner,
        progress(f"Sampling {run_config.name}", len(samples)) as advance,
    ):
        for batch in batches(samples, run_config.sampling.batch_size):
            yield from zip(batch, runner.generate(batch), strict=True)
            advance(len(batch))
    del runner
    release_memory()  # a build's child process and an engine each need the device to themselves


def _pixels(output: Generated) -> np.ndarray:
    """Return a sample in 8 bits, as frames x height x width x 3."""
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
