"""A comparison's options, checked and completed before any model is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.manifest import REFERENCE
from trtcmp._compare.gates import Thresholds
from trtcmp._compare.regression import Baseline
from trtcmp._compare.scenarios import Scenario, describe_size
from trtcmp._compare.scoring import Scoring
from trtcmp._config.commands import MAX_SAMPLES, CompareConfig, SampleOptions
from trtcmp._config.sampling import MAX_SEED, Sample, Sampling, warn_of_large_seeds
from trtcmp._core.inputs.prompt_fields import Prompt
from trtcmp._core.inputs.prompts import builtin_prompts, read_prompts
from trtcmp._core.loaders.trust import with_permissions
from trtcmp._runtime.config import RunConfig
from trtcmp._util import torchrun
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError


@dataclass(frozen=True)
class Comparison:
    """Everything that one run of `compare` needs, worked out from its config."""

    config: CompareConfig  # every option; the fields hold those that had to be worked out
    variants: list[RunConfig]  # the reference comes first
    scenarios: list[Scenario]  # the rows of the report beside the main one
    run: Path
    sampling: Sampling
    samples: list[Sample]
    prompts_given: bool
    runtime: str
    limits: Thresholds
    scoring: Scoring
    require: tuple[str, ...]
    layers_budget_bytes: int
    flags: Mapping[str, object]  # the options that reproduce this run
    notes: tuple[str, ...] = ()  # for the report
    unscored: Mapping[str, str] = field(default_factory=dict)  # variants that cannot run here, and why
    baseline: Baseline | None = None
    threads: int | None = None  # of the CPU that made the samples; None for those that torch has now
    trial: bool = False  # a quick comparison for `tune`, which reads only the scores and the samples

    def command(self, **changes: object) -> str:
        """Return the command line of this comparison, with some options changed."""
        line = CompareConfig.command_line(self.config.bundle, values={**self.flags, **changes})
        return torchrun.under_torchrun(line, max(variant.ranks for variant in self.variants))

    @property
    def equal_cost_runs(self) -> dict[str, RunConfig]:
        """The equal-cost sampling of each candidate that skips steps, by that candidate's label."""
        candidates = () if self.trial else self.variants[1:]
        return {variant.label: run for variant in candidates if (run := variant.equal_cost_run)}

    @property
    def sampled(self) -> list[tuple[RunConfig, int]]:
        """Everything that makes samples, each with the number that it makes.

        That is each variant, alone and in each scenario, and equal-cost sampling for those that skip steps.
        """
        count, batch_size = len(self.samples), self.sampling.batch_size
        equal_cost = self.equal_cost_runs.values()
        return [(run_config, count) for run_config in (*self.variants, *equal_cost)] + [
            (scenario.applied_to(variant), scenario.sample_count(count, batch_size))
            for variant in self.variants
            for scenario in self.scenarios
        ]

    def without_range_end(self, size: str | None) -> "Comparison":
        """Drop the end of the shape ranges that has this size, which the main row has turned out to have."""
        kept = [s for s in self.scenarios if not (s.range_end and describe_size(s.size) == size)]
        return replace(self, scenarios=kept)

    @property
    def on_ray(self) -> bool:
        """Whether Ray's workers make the samples."""
        return self.config.ray_address is not None or (self.config.workers or 1) > 1


def variants_to_compare(base: RunConfig, config: CompareConfig) -> list[RunConfig]:
    """Return the reference and then the candidates, which by default are the bundle's quantized variants.

    Each is `base` with another variant, and with a label that no other has.
    """
    bundle = base.bundle
    stored_source = open_bundle(bundle.root).manifest.source

    def resolve(argument: str) -> RunConfig:
        """Find the variant that [BUNDLE:]NAME names. --model applies only to a bundle of the same source."""
        folder, _, name = argument.rpartition(":")
        same_bundle = not folder or Path(folder).expanduser().resolve() == bundle.root.resolve()
        home = bundle if same_bundle else open_bundle(folder)
        source = home.manifest.source
        same_source = source.model is None or source in (stored_source, bundle.manifest.source)
        model = base.model if same_source else None
        if not same_bundle:
            eager = config.noise_floor and argument == config.reference
            home = with_permissions(home, config.with_(model=model), eager=eager)
        return replace(base, bundle=home, name=home.variant(name)[0], model=model)

    reference = replace(resolve(config.reference or REFERENCE), label=REFERENCE, cfg_parallel=False)
    excluded = (REFERENCE, reference.name) if reference.bundle is bundle else (REFERENCE,)
    candidates = config.candidate or [name for name in bundle.manifest.variants if name not in excluded]
    if not candidates:
        raise InputError(
            f"{bundle.root} has no variant to compare. Build one with --precision, or give --candidate."
        )
    variants = {REFERENCE: reference}
    for candidate in map(resolve, dict.fromkeys(candidates)):
        name = candidate.name
        labels = (name, f"{candidate.bundle.root.resolve().name}-{name}", f"{name}-{len(variants)}")
        label = next(label for label in labels if label not in variants)
        variants[label] = replace(candidate, label=label)
    return list(variants.values())


def choose_samples(sampling: Sampling, config: SampleOptions, usual_count: int) -> list[Sample]:
    """Return the samples to make. Prompts repeat to make up the count.

    Sample i has the seed `seed + i`, unless its prompt has a seed. `usual_count` is the number of samples
    when the user gives neither a count nor prompts.
    """
    prompt, prompts, count, seed = config.prompt, config.prompts, config.samples, config.seed
    if prompt is not None and prompts is not None:
        raise InputError("Give --prompt or --prompts, not both.")
    if prompt is not None:
        texts = [Prompt(text, None, None) for text in prompt]
    else:
        texts = builtin_prompts("evaluation") if prompts is None else read_prompts(prompts)
    per_prompt = sampling.samples_per_prompt
    if count is None:
        count = usual_count if prompt is None and prompts is None else len(texts) * per_prompt
    if not 1 <= count <= MAX_SAMPLES or not texts:
        raise InputError(f"--samples is {count}, but must be from 1 to {MAX_SAMPLES}.")
    if not 0 <= seed <= MAX_SEED - count:
        raise InputError(f"--seed is {seed}, but must be from 0 to {MAX_SEED - count}.")
    samples = []
    for index in range(count):
        rounds, position = divmod(index // per_prompt, len(texts))
        entry = texts[position]
        sample_seed = (
            seed + index if entry.seed is None else entry.seed + rounds * per_prompt + index % per_prompt
        )
        samples.append(Sample(index, sample_seed, entry.text, entry.negative))
    warn_of_large_seeds(samples)
    return samples


def warn_if_calibrated_on(variants: Sequence[RunConfig], samples: Sequence[Sample]) -> None:
    """Warn about each variant whose calibration used one of the samples' seeds."""
    for variant in variants:
        calibration = variant.variant.calibration
        if calibration and any(
            (sample.seed - calibration.first_seed) & MAX_SEED < calibration.size for sample in samples
        ):
            warn(f"{variant.label} was calibrated on some of these seeds, so it may score too well.")
