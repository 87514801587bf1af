"""Each side's samples: reused where they can be, and otherwise written to the run as they finish."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtcmp._bundle.manifest import REFERENCE
from trtcmp._compare.provenance import provenance
from trtcmp._compare.request import Comparison
from trtcmp._compare.run_folder import Slot, clear_other_slots, writing_run
from trtcmp._compare.sample_files import Encoded, Outcome, ReferenceSamples, encode
from trtcmp._config.sampling import Sample, batches
from trtcmp._core.metrics.schema import Output
from trtcmp._runtime.runner import Runner
from trtcmp._util.console import progress, say
from trtcmp._util.files import digest

PYTORCH = "pytorch"  # the label of the stock pipeline's outputs, for the noise floor

Batch = Sequence[Sample]


class Outputs:
    """One side's. A batch is reused whole or not at all, since a sample's bits can depend on its batch."""

    def __init__(
        self,
        asked: Comparison,
        folder: Path,
        label: str,
        samples: Sequence[Sample],
        origin: Mapping[str, Any],
        cache: ReferenceSamples | None,
    ) -> None:
        """`folder` is where the run is being written, which is not `asked.run` while it is a draft."""
        self.label, self.origin, self._folder = label, origin, folder
        self._asked, self._samples, self._cache = asked, samples, cache
        self._key = digest(origin)
        self._done: dict[int, Outcome] = {}

    def reuse(self) -> None:
        """Keep what is valid, take what the finished run or the cache has, and remove the rest."""
        resumed = 0
        for batch in self.missing():
            if kept := _all([slot.read(key) for slot, key in self._slots(batch)]):
                self._note(batch, kept)
                resumed += len(batch)
                continue
            for slot, _ in self._slots(batch):
                slot.clear()
            finished = [replace(slot, run=self._asked.run).read(key) for slot, key in self._slots(batch)]
            if kept := _all(finished):
                self.add(batch, kept, share=False)
                resumed += len(batch)
            elif self._cache and (cached := _all([self._cache.read(key) for _, key in self._slots(batch)])):
                self.add(batch, cached, share=False)
        if self._done:
            say(
                f"Reusing {len(self._done)} of {len(self._samples)} samples of {self.label}: "
                f"{resumed} from this run's folder, {len(self._done) - resumed} from the cache."
            )

    def missing(self) -> list[Batch]:
        every = batches(self._samples, self._asked.sampling.batch_size)
        return [batch for batch in every if batch[0].index not in self._done]

    def due(self) -> list[Sample]:
        return [sample for batch in self.missing() for sample in batch]

    def add(self, batch: Batch, encoded: Sequence[Encoded], *, share: bool = True) -> None:
        for (slot, key), one in zip(self._slots(batch), encoded, strict=True):
            slot.write(key, one)
            if share and self._cache and not one.outcome.failure:
                self._cache.write(key, one)
        self._note(batch, encoded)

    def complete(self, runner: Runner) -> list[Output]:
        """Make what is missing, and describe every sample."""
        if missing := self.missing():
            with progress(f"Sampling {self.label}", sum(map(len, missing))) as advance:
                for batch in missing:
                    self.add(batch, make_batch(runner, batch))
                    advance(len(batch))
        return [self._described(sample) for sample in self._samples]

    def loop_reason(self) -> str | None:
        """Why some sample's loop was not fused, whichever run or process made it."""
        return next(filter(None, (self._done[sample.index].loop_reason for sample in self._samples)), None)

    def engine_calls(self) -> int | None:
        return self._done[self._samples[0].index].engine_calls

    def _slots(self, batch: Batch) -> list[tuple[Slot, str]]:
        key = digest(self._key, batch)
        return [(Slot(self._folder, self.label, one.index), f"{key}-{one.index}") for one in batch]

    def _note(self, batch: Batch, encoded: Sequence[Encoded]) -> None:
        self._done |= {sample.index: one.outcome for sample, one in zip(batch, encoded, strict=True)}

    def _described(self, sample: Sample) -> Output:
        outcome = self._done[sample.index]
        file = Slot(self._folder, self.label, sample.index).judged_file(outcome)
        return Output.of(
            sample, self._asked.sampling, file=file, failure=outcome.failure, blanked=outcome.blanked
        )


@contextmanager
def open_outputs(asked: Comparison, samples: Sequence[Sample]) -> Iterator[tuple[Path, dict[str, Outputs]]]:
    """Yield the folder to write the run in, with only this run's samples in it, and each side's outputs."""
    origins = {side.label: provenance(asked, side) for side in asked.sampled}
    if asked.config.noise_floor:
        origins[PYTORCH] = provenance(asked, asked.sides[0], whole=True)
    for label in origins:
        for sample in samples:
            Slot(asked.run, label, sample.index).check_free()
    cache = ReferenceSamples()
    with writing_run(asked.run) as folder:
        sides = {
            label: Outputs(
                asked, folder, label, samples, origin, cache if label in (REFERENCE, PYTORCH) else None
            )
            for label, origin in origins.items()
        }
        clear_other_slots(folder, sides, len(samples))
        for outputs in sides.values():
            outputs.reuse()
        yield folder, sides


def make_batch(runner: Runner, batch: Batch) -> list[Encoded]:
    return [encode(one, runner.sampling.fps, runner.loops.reason) for one in runner.generate(batch)]


def _all(found: Sequence[Encoded | None]) -> list[Encoded]:
    """All of them or none. A failed sample counts as missing, since its cause may have passed."""
    good = [one for one in found if one and not one.outcome.failure]
    return good if len(good) == len(found) else []
