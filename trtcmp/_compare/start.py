"""From the config of `compare` to its report. Bad options are refused before torch is imported."""

from collections.abc import Sequence
from dataclasses import replace

from trtcmp._compare import request
from trtcmp._compare.baseline import read_baseline
from trtcmp._compare.gates import Thresholds, parse_require, thresholds
from trtcmp._compare.layers import budget_bytes, check_diagnosable
from trtcmp._compare.run_folder import check_run_folder, run_folder, withdraw_verdict
from trtcmp._compare.scoring import Scoring, check_scoring
from trtcmp._config.commands import CompareConfig
from trtcmp._core.loaders.identity import describe_changes
from trtcmp._core.loaders.lora_files import as_argument
from trtcmp._core.metrics.schema import Report
from trtcmp._leaves.cluster.connection import check_workers
from trtcmp._runtime.backends import why_unrunnable
from trtcmp._runtime.config import RunConfig, check_ranks, reference_config
from trtcmp._util import torchrun
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError
from trtcmp._util.files import cache_dir

_USUAL_PROMPTS = 16


def scorable(
    sides: Sequence[RunConfig], *, named: bool
) -> tuple[list[RunConfig], dict[str, str], tuple[str, ...]]:
    """The sides to run, why each other one cannot, and the report's notes.

    `named` is whether --candidate chose the sides.
    """
    reasons = {side.label: why_unrunnable(side.variant, side.runtime) for side in sides}
    for side in () if named else sides[1:]:
        skipping = side.variant.skipping
        if side.variant.ranks > 1 and side.ranks > torchrun.world_size():
            reasons[side.label] = torchrun.wrong_count("it", side.ranks)
        if skipping and skipping.fitted_with != side.sampling.loop_options():
            options = ", ".join(f"{name} {value}" for name, value in skipping.fitted_with.items())
            reasons[side.label] = (
                f"its skipped steps were fitted with {options or 'the defaults'}. Name it with --candidate "
                "to get the command that fits these."
            )
    kept = [side for side in sides if not reasons[side.label]]
    left = [side for side in sides if reasons[side.label]]
    if left and (named or left[0] is sides[0] or len(kept) < 2):
        raise InputError(f"{left[0].name} cannot be scored here: {reasons[left[0].label]}")
    notes = tuple(
        f"{side.name} was not scored, so this run cannot pass: {reasons[side.label]}" for side in left
    )
    notes += tuple(note for side in kept for note in side.notes)
    for note in notes:
        warn(note)
    return kept, {side.label: str(reasons[side.label]) for side in left}, notes


def start_comparison(config: CompareConfig) -> Report:
    run = run_folder(config.bundle, config.out)
    withdraw_verdict(run)
    own = reference_config(config, eager=config.noise_floor)
    sampling = own.sampling
    check_run_folder(run)
    sides = request.variants_to_compare(own, config)
    sides, unscored, notes = scorable(sides, named=bool(config.candidate))
    for side in {side.bundle.root: side for side in sides}.values():
        changed = describe_changes(
            side.bundle, side.model, eager=config.noise_floor and side.bundle is sides[0].bundle
        )
        notes += (*side.bundle.manifest.source.lora_warnings(), *filter(None, [changed]))
    notes += tuple(f"Every side had the LoRA {as_argument(lora)} swapped in." for lora in own.loras)
    if config.layers:
        cache_dir("traces", to_write=True)
    flags = config.flat() | {"out": run, "lora": [*map(as_argument, own.loras)] or None}
    limits = thresholds(
        **config.model_dump(include={*Thresholds.model_fields}), has_baseline=config.baseline is not None
    )
    scoring = Scoring.parse(config.model_dump(include={*Scoring.model_fields}), "Scoring")
    asked = request.Comparison(
        config=config,
        sides=sides,
        notes=notes,
        run=run,
        sampling=sampling,
        samples=request.choose_samples(sampling, config, _USUAL_PROMPTS * sampling.samples_per_prompt),
        prompts_given=config.prompt is not None or config.prompts is not None,
        runtime=own.runtime,
        limits=limits,
        scoring=scoring.with_networks(limits.networks).with_(inpainted=sampling.mask_image is not None),
        require=parse_require(config.require),
        layers_budget_bytes=budget_bytes(config.layers_budget, config.layers),
        flags=flags,
        unscored=unscored,
    )
    check_ranks(sides)
    if (split := next((side for side in sides if side.ranks > 1), None)) and asked.on_ray:
        raise InputError(
            f"Ray takes each variant in one process, and {split.name} "
            f"runs on {split.ranks} ranks. Use it on a variant that is not split, with no --cfg-parallel."
        )
    for side in sides:
        side.check()
    if config.layers:
        check_diagnosable(sides)
    request.warn_if_calibrated_on(sides, asked.samples)
    check_workers(asked)
    asked = replace(asked, baseline=read_baseline(asked, config.baseline, config.tolerance))
    check_scoring(asked.scoring, sampling)
    from trtcmp._compare.compare import run_comparison
    from trtcmp._leaves.cluster.workers import make_on_workers

    return run_comparison(asked, make_on_workers)
