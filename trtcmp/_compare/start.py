"""From the options of `compare` to its report. Bad ones are refused before torch is imported."""

from dataclasses import replace
from types import SimpleNamespace

from trtcmp._compare import request
from trtcmp._compare.baseline import read_baseline
from trtcmp._compare.cluster import check_workers
from trtcmp._compare.run_folder import check_run_folder, run_folder
from trtcmp._compare.unscored import scorable
from trtcmp._core.errors import InputError
from trtcmp._core.files import cache_dir
from trtcmp._diagnose.matching import budget_bytes, diffed_components
from trtcmp._inputs.options import picked
from trtcmp._judge.gates import Thresholds, parse_require, thresholds
from trtcmp._judge.samples import Scoring, check_scoring
from trtcmp._judge.schema import Report
from trtcmp._runner.spec import check_ranks, reference_spec
from trtcmp._sources.adapter_files import as_argument
from trtcmp._sources.origins import changes

_USUAL_PROMPTS = 16


def start_comparison(given: SimpleNamespace) -> Report:
    own = reference_spec(given)
    bundle, sampling = own.bundle, own.sampling
    run = run_folder(bundle.root, given.out)
    check_run_folder(run)
    sides = request.contenders(own, given)
    sides, unscored, notes = scorable(sides, named=bool(given.candidate))
    for side in {side.bundle.root: side for side in sides}.values():
        changed = changes(side.bundle, side.model, whole=given.noise_floor and side.bundle is sides[0].bundle)
        notes += (*side.bundle.manifest.lora_warnings(), *filter(None, [changed]))
    if own.loras and given.layers:
        raise InputError("--layers reads the graphs, which lack --lora. Fuse it with `trtcmp build --lora`.")
    notes += tuple(f"Every side had the LoRA {as_argument(lora)} swapped in." for lora in own.loras)
    if given.layers:
        cache_dir("traces", to_write=True)
    flags = vars(given) | given.sampling | {"out": run, "lora": [*map(as_argument, own.loras)] or None}
    limits = thresholds(**picked(given, Thresholds.model_fields), has_baseline=given.baseline is not None)
    scoring = Scoring.parse(picked(given, Scoring.model_fields), "Scoring")
    asked = request.Comparison(
        given=given,
        sides=sides,
        notes=notes,
        run=run,
        sampling=sampling,
        samples=request.choose_samples(sampling, given, _USUAL_PROMPTS * sampling.samples_per_prompt),
        prompts_given=given.prompt is not None or given.prompts is not None,
        runtime=own.runtime,
        limits=limits,
        scoring=scoring.with_networks(limits.networks).with_(inpainted=sampling.mask_image is not None),
        require=parse_require(given.require),
        layers_budget_bytes=budget_bytes(given.layers_budget, given.layers),
        flags=flags,
        unscored=unscored,
    )
    check_ranks(sides)
    if (split := next((side for side in sides if side.ranks > 1), None)) and (given.layers or asked.on_ray):
        raise InputError(
            f"{'--layers' if given.layers else 'Ray'} takes each variant in one process, and {split.name} "
            f"runs on {split.ranks} ranks. Use it on a variant that is not split, with no --cfg-parallel."
        )
    for side in sides:
        side.check()
    for side in sides[1:] if given.layers else ():
        diffed_components(sides[0], side)
    request.warn_if_calibrated_on(sides, asked.samples)
    check_workers(asked)
    asked = replace(asked, baseline=read_baseline(asked, given.baseline, given.tolerance))
    check_scoring(asked.scoring, sampling)
    from trtcmp._compare.compare import run_comparison

    return run_comparison(asked)
