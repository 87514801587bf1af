"""Checks and completes a search's options before any model is loaded."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from trtcmp._build.request import UNQUANTIZED, variant_name
from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.manifest import REFERENCE
from trtcmp._bundle.update import Update, updating
from trtcmp._compare.gates import Thresholds, thresholds
from trtcmp._compare.run_folder import default_folder, mark_as_run
from trtcmp._compare.scenarios import plan_scenarios
from trtcmp._compare.scoring import Scoring, check_scoring
from trtcmp._config.commands import CompareConfig, TuneConfig
from trtcmp._config.options import flag
from trtcmp._config.precisions import PRECISIONS
from trtcmp._config.sampling import Sample
from trtcmp._core.compiler.estimate import find_card
from trtcmp._core.inputs.prompts import builtin_prompts, read_prompts
from trtcmp._core.loaders.trust import with_permissions
from trtcmp._core.metrics.pixels import PSNR_CAP_DB
from trtcmp._leaves.tuning.report import MARK, REPORT
from trtcmp._leaves.tuning.search import Point
from trtcmp._runtime.backends import choose_runtime
from trtcmp._runtime.config import RunConfig, rank_driver, with_options
from trtcmp._util import torchrun
from trtcmp._util.console import say, warn
from trtcmp._util.errors import InputError, choose
from trtcmp._util.files import cache_dir, is_taken, require_writable, write_text
from trtcmp._util.records import read_json

DEFAULT_NAME = "best"
FIRST_SEED = 2_000_000_000  # far from compare's and calibration's
GATE_OPTIONS = tuple(name for name in Thresholds.model_fields if name in TuneConfig.model_fields)
_SEEDS_PER_SET = 1_000_000

Purpose = Literal["fitting", "search", "confirmation"]  # fitting's samples also rank the layers
_PURPOSES: tuple[Purpose, ...] = ("fitting", "search", "confirmation")


class TuneRequest:
    """A search's config, with the bundle, the target and the samples that it stands for.

    `start` is the variant that --variant names, or None if the search may start from any. `name` is that of
    the variant to add.
    """

    def __init__(self, config: TuneConfig) -> None:
        asks_for_skipping = config.skip_steps or config.computed_steps is not None
        self.tunes_layers = config.variant is None or not asks_for_skipping
        self.has_target = config.variant is None or any(getattr(config, n) is not None for n in GATE_OPTIONS)
        self.point = _parse_point(config.point)
        self.bundle = with_permissions(open_bundle(config.bundle), config, eager=self.tunes_layers)
        self.start = None if config.variant is None else self.bundle.variant(config.variant)[0]
        self.computed_steps = self.point.steps if self.point else config.computed_steps
        if self.start and (skipping := (variant := self.bundle.manifest.variants[self.start]).skipping):
            fitted = TuneConfig.read(bundle=config.bundle, **variant.refit_options(self.start)).sampling
            config = config.with_(sampling={**fitted, **config.sampling})
            if not (asks_for_skipping or self.point):
                self.computed_steps = skipping.computed_steps
        self.skips_steps = bool(config.variant is None or config.skip_steps or self.computed_steps)
        self.config = config
        self.precisions = self._precisions()

        # The bundle's latents are left out, since every sample of a search has a seed of its own.
        sampling = with_options(self.bundle, self.bundle.sampling, config.sampling).with_(latents=None)
        runtime = choose_runtime(config.runtime)
        reference = RunConfig(
            self.bundle, REFERENCE, sampling, runtime, model=config.model, offload=config.offload
        )
        sampling, self.scenarios = plan_scenarios([reference], config)
        self.reference = replace(reference, sampling=sampling, skips=False)
        self._check_options()
        self.gate = config.gate or ("auto" if config.variant is None else "none")
        limits = config.model_dump(include={*GATE_OPTIONS} - {"gate"})
        # No comparison reports more than the cap, so the search itself fails a target that is beyond it.
        limits["min_psnr"] = config.min_psnr and min(config.min_psnr, PSNR_CAP_DB)
        self.limits = thresholds(self.gate, **limits)
        self.min_psnr_db = config.min_psnr or self.limits.min_psnr
        self.name = self._checked_name(self._default_name() if config.name is None else config.name)
        self.out = self._out_folder()
        self.prompts = builtin_prompts("tuning") if config.prompts is None else read_prompts(config.prompts)
        self._check_prompts()
        self.reference.check()
        for scenario in self.scenarios:
            if not scenario.adapter:
                scenario.applied_to(self.reference).check()
        scoring = Scoring.parse(config.model_dump(include={*Scoring.model_fields}), "Scoring")
        check_scoring(scoring.with_networks(self.limits.networks), sampling)

    def run_config(self, variant: str) -> RunConfig:
        """Return how one of the bundle's variants runs in this search, with every step computed."""
        return replace(self.reference, name=variant)

    def samples(self, purpose: Purpose, count: int, attempt: int = 0) -> list[Sample]:
        """Return the samples for one purpose. Each attempt at confirmation gets fresh ones.

        No two sets share a seed. Fitting and search take the first third of the prompts, and confirmation the
        rest.
        """
        split = max(1, len(self.prompts) // 3)
        prompts = (
            self.prompts[split:] if purpose == "confirmation" else self.prompts[:split]
        ) or self.prompts
        first = FIRST_SEED + _SEEDS_PER_SET * (_PURPOSES.index(purpose) + attempt)
        calibrated = {sample.seed for sample in self._calibration_samples()}
        while taken := calibrated.intersection(range(first, first + count)):
            first = max(taken) + 1
        if not self.bundle.manifest.prompted:
            return [Sample(index, first + index) for index in range(count)]
        per_prompt = self.reference.sampling.samples_per_prompt
        chosen = (prompts[index // per_prompt % len(prompts)] for index in range(count))
        return [
            Sample(index, first + index, prompt.text, prompt.negative) for index, prompt in enumerate(chosen)
        ]

    def comparison(self, variant: str, samples: list[Sample], run: Path, prompt_file: Path) -> CompareConfig:
        """Return the config of a comparison of these samples. Their prompts are written to `prompt_file`."""
        prompted = self.bundle.manifest.prompted
        if prompted:
            distinct = samples[:: self.reference.sampling.samples_per_prompt]
            rows = (
                {"prompt": sample.prompt, "negative_prompt": sample.negative_prompt} for sample in distinct
            )
            write_text(prompt_file, "".join(f"{json.dumps(row)}\n" for row in rows))
        shared = {name: value for name, value in self.config if name in CompareConfig.model_fields}
        particular = {
            "out": run,
            "candidate": (variant,),
            "gate": self.gate,
            "min_psnr": self.config.min_psnr and self.limits.min_psnr,
            "prompts": prompt_file if prompted else None,
            "seed": samples[0].seed,
            "samples": len(samples),
        }
        return CompareConfig.model_validate(shared | particular)

    def command(self, options: Mapping[str, object]) -> str:
        """Return the command line that tunes this bundle with these options, on as many ranks as now."""
        if not isinstance(options.get("model"), str | Path):
            options = {**options, "model": None}
        line = TuneConfig.command_line(self.bundle.root, values=options)
        return torchrun.under_torchrun(line, torchrun.world_size() if rank_driver.get() else 1)

    def rename_for_a_miss(self) -> None:
        """Give the new variant a name that claims no figure, unless the user chose its name."""
        if self.config.name is None and self.start and not (self.config.computed_steps or self.point):
            self.name = self._checked_name(f"{self.start[:48]}-{'' if self.tunes_layers else 'skip-'}closest")

    @contextmanager
    def updating(self) -> Iterator[Update]:
        """Hold the bundle for the whole search, so that no build changes it in the meantime."""
        mark_as_run(self.out)  # first, so that a folder which cannot be written is found early
        write_text(self.out / MARK, "")
        with updating(self.bundle.root) as update:
            if not update.previous or update.previous.manifest.files != self.bundle.manifest.files:
                raise InputError(f"{self.bundle.root} was rebuilt before the search began. Run it again.")
            yield update
            update.empty_store()  # a search that adds no variant has made no commit

    def _precisions(self) -> tuple[str, ...] | None:
        """Return the quantized precisions that --precision allows, or None for all."""
        if self.config.precision is None:
            return None
        if self.start:
            raise InputError(
                f"--precision would have no effect beside --variant {self.start}. Leave one out."
            )
        if not self.config.precision:
            raise InputError("--precision is empty. Give fp8, int8, nvfp4, or none for the reference alone.")
        chosen = (choose("precision", name, [*PRECISIONS, UNQUANTIZED]) for name in self.config.precision)
        return tuple(name for name in chosen if name != UNQUANTIZED)

    def _check_options(self) -> None:
        """Refuse options that state no goal, or that would have no effect."""
        config = self.config
        if config.sampling.get("latents"):
            raise InputError("--latents would have no effect: each sample of a search has a seed of its own.")
        if config.prompts is not None and not self.bundle.manifest.prompted:
            raise InputError("--prompts would have no effect: the bundle's model takes none. Leave it out.")
        if config.gpu is not None:
            find_card(config.gpu)
            if self.reference.on_gpu:
                raise InputError(
                    "--gpu would have no effect: time is measured on the GPU that is present. "
                    "Leave it out, or give --runtime onnxruntime to have it estimated."
                )
        if self.point == Point(REFERENCE):
            raise InputError(
                f"--point {self.point} is the reference itself. Ship it with --variant reference."
            )
        if self.point and config.computed_steps:
            raise InputError("--computed-steps would have no effect: --point gives the steps. Leave it out.")
        if self.start is None:
            return
        if config.skip_steps and not (self.has_target or config.computed_steps or self.point):
            raise InputError("--skip-steps needs a target, such as --min-psnr 30, or --computed-steps.")
        if not self.tunes_layers and config.min_quantized is not None:
            raise InputError(
                "With --variant, --min-quantized is for layers alone. Leave out --variant to search for "
                "layers and steps together."
            )
        if self.tunes_layers and not (self.has_target or config.min_quantized or self.point):
            raise InputError(
                "Give a target, such as --min-psnr 30, a budget, such as --min-quantized 0.9, or "
                "--computed-steps. Or leave out --variant, to search everything."
            )
        built = self.bundle.sampling
        changed = [name for name, value in config.sampling.items() if built.updated({name: value}) != built]
        if changed and not self.skips_steps:
            raise InputError(
                f"With --variant, {flag(changed[0])} is for skipped steps, and layers are tuned at the "
                "bundle's sampling. Leave out one of the two."
            )

    def _check_prompts(self) -> None:
        if any(prompt.seed is not None for prompt in self.prompts):
            say("The seeds in --prompts are not used, since a search needs fresh ones for each confirmation")
        calibrated = {sample.prompt for sample in self._calibration_samples()}
        if calibrated.intersection(prompt.text for prompt in self.prompts):
            warn("The bundle was calibrated on some of these prompts, so it may score too well.")

    def _calibration_samples(self) -> list[Sample]:
        calibrations = (variant.calibration for variant in self.bundle.manifest.variants.values())
        return [sample for calibration in calibrations if calibration for sample in calibration.samples]

    def _default_name(self) -> str:
        config, point = self.config, self.point
        if point:
            parts = [point.base[:40], f"{point.kept}kept", f"{point.steps}calls" if point.steps else ""]
            return "-".join(filter(None, parts))
        if self.start is None:
            return DEFAULT_NAME
        if config.computed_steps:
            goal = f"{config.computed_steps}calls"
        elif self.has_target:
            goal = "skip-" * config.skip_steps + (f"{config.min_psnr:g}db" if config.min_psnr else "tuned")
        else:
            goal = f"{100 * (config.min_quantized or 0):g}pct"
        return f"{self.start[:48]}-{goal}"

    def _checked_name(self, text: str) -> str:
        """Check the new variant's name. It may replace only a childless result of this kind of search."""
        name, manifest = variant_name(text), self.bundle.manifest
        if old := manifest.variants.get(name):
            tuned_layers = (old.recipe or {}).get("unquantized_layers") or name == manifest.default_variant
            replaceable = bool((self.skips_steps and old.skipping) or (self.tunes_layers and tuned_layers))
            refitted = old.skipping and not self.tunes_layers
            replaceable &= bool(name != self.start or refitted)
        # A parent's name is taken even if a pack has left that variant out.
        is_parent = name != self.start and name in (variant.parent for variant in manifest.variants.values())
        if (old and not replaceable) or is_parent:
            raise InputError(f"Tuning would replace the variant {name}. Give --name another name.")
        return name

    def _out_folder(self) -> Path:
        """Return the report's folder, after checking that the search can write wherever it has to."""
        out = Path(self.config.out or default_folder(self.bundle.root, f"-{self.name}", _tuned)).expanduser()
        require_writable(out, "--out")
        require_writable(self.bundle.root, "a copy of the bundle")
        cache_dir(to_write=True)
        if not (out / MARK).exists() and is_taken(out):
            raise InputError(f"{out} holds files that are not a tuning's. Give --out a new or empty folder.")
        return out


def _parse_point(text: str | None) -> Point | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([^:]+):([0-9]{1,9}):([1-9][0-9]{0,8}|all)", text.lower())):
        raise InputError(f"--point is {text!r:.80}, but must be as tune.html gives it, such as int8:3:12.")
    return Point(match[1], int(match[2]), None if match[3] == "all" else int(match[3]))


def _tuned(folder: Path) -> list[str]:
    """Return the bundle that the report in `folder` is about."""
    return [str(read_json(folder / REPORT).get("bundle"))]
