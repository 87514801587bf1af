"""From the options of `compare` to its report. Bad ones are refused before torch is imported."""

from dataclasses import replace

from trtcmp._compare import request
from trtcmp._compare.baseline import read_baseline
from trtcmp._compare.cluster import check_workers
from trtcmp._compare.run_folder import check_run_folder, run_folder, withdraw_verdict
from trtcmp._compare.unscored import scorable
from trtcmp._core.errors import InputError
from trtcmp._core.files import cache_dir
from trtcmp._diagnose.matching import budget_bytes, diffed_components
from trtcmp._inputs.commands import CompareConfig
from trtcmp._judge.gates import Thresholds, parse_require, thresholds
from trtcmp._judge.samples import Scoring, check_scoring
from trtcmp._judge.schema import Report
from trtcmp._runner.spec import check_ranks, reference_spec
from trtcmp._sources.adapter_files import as_argument
from trtcmp._sources.origins import changes

_USUAL_PROMPTS = 16


def start_comparison(config: CompareConfig) -> Report:
    run = run_folder(config.bundle, config.out)
    withdraw_verdict(run)
    own = reference_spec(config, whole=config.noise_floor)
    sampling = own.sampling
    check_run_folder(run)
    sides = request.contenders(own, config)
    sides, unscored, notes = scorable(sides, named=bool(config.candidate))
    for side in {side.bundle.root: side for side in sides}.values():
        changed = changes(
            side.bundle, side.model, whole=config.noise_floor and side.bundle is sides[0].bundle
        )
        notes += (*side.bundle.manifest.lora_warnings(), *filter(None, [changed]))
    if own.loras and config.layers:
        raise InputError("--layers reads the graphs, which lack --lora. Fuse it with `trtcmp build --lora`.")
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
    if (split := next((side for side in sides if side.ranks > 1), None)) and (config.layers or asked.on_ray):
        raise InputError(
            f"{'--layers' if config.layers else 'Ray'} takes each variant in one process, and {split.name} "
            f"runs on {split.ranks} ranks. Use it on a variant that is not split, with no --cfg-parallel."
        )
    for side in sides:
        side.check()
    for side in sides[1:] if config.layers else ():
        diffed_components(sides[0], side)
    request.warn_if_calibrated_on(sides, asked.samples)
    check_workers(asked)
    asked = replace(asked, baseline=read_baseline(asked, config.baseline, config.tolerance))
    check_scoring(asked.scoring, sampling)
    from trtcmp._compare.compare import run_comparison

    return run_comparison(asked)
