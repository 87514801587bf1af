"""A comparison's options, checked and completed before any model is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.manifest import REFERENCE
from trtcmp._compare.gates import Thresholds
from trtcmp._compare.regression import Baseline
from trtcmp._compare.scoring import Scoring
from trtcmp._config.commands import MAX_SAMPLES, CompareConfig, SampleOptions
from trtcmp._config.sampling import MAX_SEED, Sample, Sampling, warn_of_large_seeds
from trtcmp._core.inputs.prompt_fields import Prompt
from trtcmp._core.inputs.prompts import builtin_prompts, read_prompts
from trtcmp._core.loaders.trust import for_running
from trtcmp._runtime.config import RunConfig
from trtcmp._util import torchrun
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError


@dataclass(frozen=True)
class Comparison:
    config: CompareConfig  # every option; the fields hold those that had to be worked out
    sides: list[RunConfig]  # the reference first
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

    def command(self, **changes: object) -> str:
        """The command line of this comparison, with some options changed."""
        line = CompareConfig.command_line(self.config.bundle, values={**self.flags, **changes})
        return torchrun.under_torchrun(line, max(side.ranks for side in self.sides))

    @property
    def sampled(self) -> list[RunConfig]:
        """The sides, and the controls of the candidates that skip steps."""
        return [*self.sides, *filter(None, (side.control for side in self.sides[1:]))]

    @property
    def on_ray(self) -> bool:
        return self.config.ray_address is not None or (self.config.workers or 1) > 1


def variants_to_compare(own: RunConfig, config: CompareConfig) -> list[RunConfig]:
    """The reference, and then the candidates: by default, the bundle's quantized variants."""
    bundle, reference, candidates = own.bundle, config.reference, config.candidate
    stored = open_bundle(bundle.root).manifest.source

    def find(given: str) -> RunConfig:
        folder, _, name = given.rpartition(":")
        same = not folder or Path(folder).expanduser().resolve() == bundle.root.resolve()
        home = bundle if same else open_bundle(folder)
        source = home.manifest.source
        model = own.model if source.model is None or source in (stored, bundle.manifest.source) else None
        if not same:
            whole = config.noise_floor and given == reference
            home = for_running(home, config.with_(model=model), whole=whole)
        return replace(own, bundle=home, name=home.variant(name)[0], model=model)

    sides = [replace(find(reference or REFERENCE), label=REFERENCE, cfg_parallel=False)]
    others = [name for name in bundle.manifest.variants if name != REFERENCE]
    chosen = candidates or [n for n in others if sides[0].bundle is not bundle or n != sides[0].name]
    if not chosen:
        raise InputError(
            f"{bundle.root} has no variant to compare. Build one with --precision, or give --candidate."
        )
    for found in map(find, dict.fromkeys(chosen)):
        name, taken = found.name, {side.label for side in sides}
        labels = (name, f"{found.bundle.root.resolve().name}-{name}", f"{name}-{len(sides)}")
        sides.append(replace(found, label=next(label for label in labels if label not in taken)))
    return sides


def choose_samples(sampling: Sampling, config: SampleOptions, usual_count: int) -> list[Sample]:
    """Sample i has the seed `seed + i`, unless its prompt has one. Prompts repeat to make up the count."""
    prompt, prompts, count, seed = config.prompt, config.prompts, config.samples, config.seed
    if prompt is not None and prompts is not None:
        raise InputError("Give --prompt or --prompts, not both.")
    if prompt is not None:
        texts = [Prompt(text, None, None) for text in prompt]
    else:
        texts = builtin_prompts("evaluation") if prompts is None else read_prompts(prompts)
    each = sampling.samples_per_prompt
    if count is None:
        count = usual_count if prompt is None and prompts is None else len(texts) * each
    if not 1 <= count <= MAX_SAMPLES or not texts:
        raise InputError(f"--samples is {count}, but must be from 1 to {MAX_SAMPLES}.")
    if not 0 <= seed <= MAX_SEED - count:
        raise InputError(f"--seed is {seed}, but must be from 0 to {MAX_SEED - count}.")
    samples = []
    for index in range(count):
        rounds, position = divmod(index // each, len(texts))
        chosen = texts[position]
        own = seed + index if chosen.seed is None else chosen.seed + rounds * each + index % each
        samples.append(Sample(index, own, chosen.text, chosen.negative))
    warn_of_large_seeds(samples)
    return samples


def warn_if_calibrated_on(sides: Sequence[RunConfig], samples: Sequence[Sample]) -> None:
    for side in sides:
        seen = side.variant.calibration
        if seen and any((sample.seed - seen.first_seed) & MAX_SEED < seen.size for sample in samples):
            warn(f"{side.label} was calibrated on some of these seeds, so it may score too well.")
