"""Each variant's samples, which are reused where they can be and otherwise written as they finish."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trtcmp._bundle.manifest import REFERENCE
from trtcmp._compare.provenance import provenance
from trtcmp._compare.request import Comparison
from trtcmp._compare.run_folder import Slot, clear_other_slots, writing_run
from trtcmp._compare.sample_files import Encoded, Outcome, ReferenceSamples, encode
from trtcmp._config.sampling import Sample, batches
from trtcmp._core.metrics.schema import Output
from trtcmp._util.background import in_background
from trtcmp._util.console import progress, say
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest

if TYPE_CHECKING:
    from trtcmp._runtime.runner import Runner

PYTORCH = "pytorch"  # the label of eager PyTorch's outputs, for the noise floor

Batch = Sequence[Sample]


class Outputs:
    """One variant's samples in a run.

    A batch is reused entirely or not at all, since a sample's bits can depend on the rest of its batch.
    """

    def __init__(
        self,
        comparison: Comparison,
        folder: Path,
        label: str,
        samples: Sequence[Sample],
        origin: Mapping[str, object],
        cache: ReferenceSamples | None,
    ) -> None:
        """`origin` is the variant's provenance, and `folder` is where the run is being written.

        That is not `comparison.run` while the run is a draft.
        """
        self.label, self.origin, self._folder = label, origin, folder
        self._comparison, self._samples, self._cache = comparison, samples, cache
        self._key = digest(origin)
        self._done: dict[int, Outcome] = {}

    def reuse(self) -> None:
        """Keep the valid samples, copy in those of the finished run or the cache, and remove the rest."""
        resumed = 0
        for batch in self.missing():
            if stored := _all_or_none([slot.read(key) for slot, key in self._keyed_slots(batch)]):
                self._mark_done(batch, stored)
                resumed += len(batch)
                continue
            for slot, _ in self._keyed_slots(batch):
                slot.clear()
            finished = [
                replace(slot, run=self._comparison.run).read(key) for slot, key in self._keyed_slots(batch)
            ]
            if stored := _all_or_none(finished):
                self.add(batch, stored, share=False)
                resumed += len(batch)
            elif self._cache and (
                cached := _all_or_none([self._cache.read(key) for _, key in self._keyed_slots(batch)])
            ):
                self.add(batch, cached, share=False)
        if self._done:
            say(
                f"Reusing {len(self._done)} of {len(self._samples)} samples of {self.label}: "
                f"{resumed} from this run's folder, {len(self._done) - resumed} from the cache."
            )

    def missing(self) -> list[Batch]:
        """Return the batches that are still to be made."""
        all_batches = batches(self._samples, self._comparison.sampling.batch_size)
        return [batch for batch in all_batches if batch[0].index not in self._done]

    def due(self) -> list[Sample]:
        """Return the samples that are still to be made."""
        return [sample for batch in self.missing() for sample in batch]

    def add(self, batch: Batch, encoded: Sequence[Encoded], *, share: bool = True) -> None:
        """Write a finished batch to the run, and with `share` to the cache of reference samples too."""
        for (slot, key), files in zip(self._keyed_slots(batch), encoded, strict=True):
            slot.write(key, files)
            if share and self._cache and not files.outcome.failure:
                self._cache.write(key, files)
        self._mark_done(batch, encoded)

    def complete(self, runner: "Runner") -> None:
        """Make the missing samples."""

        def store(batch: Batch, encode_all: Callable[[], list[Encoded]]) -> None:
            self.add(batch, encode_all())

        self._loop_reason = runner.loops.reason
        if missing := self.missing():
            with (
                progress(f"Sampling {self.label}", sum(map(len, missing))) as advance,
                in_background() as start,
            ):
                for batch in missing:
                    start(partial(store, batch, make_batch(self._comparison, runner, batch)))
                    advance(len(batch))

    def described(self) -> list[Output]:
        """Return a description of every sample. None may be missing."""
        return [self._describe(sample) for sample in self._samples]

    def loop_reason(self) -> str | None:
        """Return why the runner that `complete` was given does not fuse its loop, or None if it does."""
        return self._loop_reason

    def engine_calls(self) -> int | None:
        """Return how many times the first sample called the denoiser's engine."""
        return self._done[self._samples[0].index].engine_calls

    def _keyed_slots(self, batch: Batch) -> list[tuple[Slot, str]]:
        """Return each sample's place in the run, and the key that its record must match."""
        key = digest(self._key, batch)
        return [(Slot(self._folder, self.label, sample.index), f"{key}-{sample.index}") for sample in batch]

    def _mark_done(self, batch: Batch, encoded: Sequence[Encoded]) -> None:
        self._done |= {sample.index: files.outcome for sample, files in zip(batch, encoded, strict=True)}

    def _describe(self, sample: Sample) -> Output:
        outcome = self._done[sample.index]
        file = Slot(self._folder, self.label, sample.index).judged_file(outcome)
        return Output.of(
            sample, self._comparison.sampling, file=file, failure=outcome.failure, blanked=outcome.blanked
        )


@contextmanager
def open_outputs(
    comparison: Comparison, samples: Sequence[Sample]
) -> Iterator[tuple[Path, dict[str, Outputs]]]:
    """Yield the folder to write the run in, and each variant's outputs by label.

    The folder then holds only the samples that this run can reuse.
    """
    origins = {variant.label: provenance(comparison, variant) for variant, _ in comparison.sampled}
    counts = {variant.label: count for variant, count in comparison.sampled}
    if comparison.config.noise_floor:
        origins[PYTORCH] = provenance(comparison, comparison.variants[0], eager=True)
        counts[PYTORCH] = len(samples)
    for label, count in counts.items():
        for sample in samples[:count]:
            Slot(comparison.run, label, sample.index).check_free()
    reference = comparison.variants[0]
    labels = [
        REFERENCE,
        PYTORCH,
        *(scenario.applied_to(reference).label for scenario in comparison.scenarios),
    ]
    caches = dict.fromkeys(labels, ReferenceSamples())
    with writing_run(comparison.run) as folder:
        by_label = {
            label: Outputs(comparison, folder, label, samples[: counts[label]], origin, caches.get(label))
            for label, origin in origins.items()
        }
        clear_other_slots(folder, counts)
        for outputs in by_label.values():
            outputs.reuse()
        yield folder, by_label


def make_batch(comparison: Comparison, runner: "Runner", batch: Batch) -> Callable[[], list[Encoded]]:
    """Generate one batch, and return a function that encodes it.

    One of --sizes that the pipeline rounds to another size is refused.
    """
    from trtcmp._core.pipelines.call_checks import check_output_size

    sampling, outputs = runner.sampling, runner.generate(batch, eight_bit=True)
    if comparison.config.sizes:
        try:
            check_output_size(runner.pipeline, sampling.with_(num_frames=None), outputs[0].frames.shape)
        except InputError as error:
            raise InputError(f"--sizes has {sampling.width}x{sampling.height}. {error.reason}") from None
    return lambda: [encode(generated, sampling.fps) for generated in outputs]


def refused_batch(batch: Batch, error: InputError) -> list[Encoded]:
    """Return the failed samples of a variant that refuses the adapter which they were to be made with."""
    return [Encoded(Outcome(endings=(), failure=f"the adapter was refused: {error}"), {}) for _ in batch]


def _all_or_none(samples: Sequence[Encoded | None]) -> list[Encoded]:
    """Return the samples if all are good, or else none. A failed one is retried, as its cause may pass."""
    good = [sample for sample in samples if sample and not sample.outcome.failure]
    return good if len(good) == len(samples) else []
