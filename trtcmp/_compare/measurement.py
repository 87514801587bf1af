"""What a comparison measured besides its samples. A run keeps it, so that another gate needs no model."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trtcmp._compare.provenance import provenance
from trtcmp._compare.request import Comparison
from trtcmp._compare.run_folder import MEASUREMENT
from trtcmp._config.sampling import Sample
from trtcmp._core.loaders.identity import reads_files
from trtcmp._core.loaders.lora_files import verified_file
from trtcmp._core.metrics.schema import EndToEnd, GoldenCallCheck, VariantRun
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest, write_text
from trtcmp._util.records import Record
from trtcmp._util.version import __version__


class Measurement(Record):
    """All that judging needs from the pipeline and the engines, apart from the samples' files."""

    samples: tuple[Sample, ...]  # without their prompts, if the model takes none
    threads: int  # of the CPU, on which a sample's last bits depend
    size: str | None  # of the main row
    scenarios: tuple[str, ...]  # the names of those that were run
    notes: tuple[str, ...]  # on those that were not
    variants: dict[str, VariantRun]  # by label
    golden_calls: tuple[GoldenCallCheck, ...]
    end_to_end: EndToEnd

    def applied_to(self, comparison: Comparison) -> Comparison:
        """Return the comparison as it was carried out."""
        scenarios = [scenario for scenario in comparison.scenarios if scenario.name in self.scenarios]
        notes = (*comparison.notes, *self.notes)
        return replace(comparison, scenarios=scenarios, notes=notes, threads=self.threads)


class _Stored(Record):
    work: str  # a digest of all that the measurement depends on
    gate: str  # a digest of how it was first judged
    measurement: Measurement


def store_measurement(folder: Path, comparison: Comparison, measurement: Measurement) -> None:
    stored = _Stored(work=_work_key(comparison), gate=_gate_key(comparison), measurement=measurement)
    write_text(folder / MEASUREMENT, stored.model_dump_json())


def earlier_measurement(comparison: Comparison) -> Measurement | None:
    """Return the measurement of the finished run, if this comparison differs from it only in how it judges.

    Times and memory vary from run to run. So where they are measured, the same gate measures them again.
    """
    if comparison.config.layers:
        return None
    with suppress(OSError, ValueError, InputError):
        for variant in comparison.variants:
            if reads_files(variant.bundle, variant.model, eager=False):
                for lora in variant.bundle.manifest.source.loras:
                    verified_file(lora)  # if one has changed, loading the model says so
        stored = _Stored.model_validate_json((comparison.run / MEASUREMENT).read_bytes())
        varies = any(variant.on_gpu or variant.ranks > 1 for variant in comparison.variants)
        if stored.work == _work_key(comparison) and not (varies and stored.gate == _gate_key(comparison)):
            return stored.measurement
    return None


def _work_key(comparison: Comparison) -> str:
    config, any_threads, reference = comparison.config, replace(comparison, threads=1), comparison.variants[0]
    return digest(
        __version__,
        [
            (variant.label, variant.name, str(variant.bundle.root), count, provenance(any_threads, variant))
            for variant, count in comparison.sampled
        ],
        [variant.bundle.manifest.files for variant in comparison.variants],
        config.noise_floor and provenance(any_threads, reference, eager=True),
        (comparison.samples, comparison.prompts_given, comparison.trial),
        (config.warmup_runs, config.measure_runs),
    )


def _gate_key(comparison: Comparison) -> str:
    config = comparison.config
    return digest(comparison.limits, comparison.require, str(config.baseline), config.tolerance)
