"""Runs a search from start to finish: offers points, tries and confirms them, and then changes the bundle.

There is one search. With --variant it has one base, and offers only points that differ in their layers, or
only points that differ in their steps.
"""

import math
from dataclasses import replace

from trtcmp._core.compiler.estimate import Card
from trtcmp._core.metrics.schema import Summary
from trtcmp._core.metrics.stats import summarize
from trtcmp._leaves.ranking.groups import predicted_gains_db
from trtcmp._leaves.ranking.rank import rank_layers
from trtcmp._leaves.tuning.bases import Base, new_bases
from trtcmp._leaves.tuning.budget import within_budget
from trtcmp._leaves.tuning.page import write_results
from trtcmp._leaves.tuning.rebuilding import TrialBuilder, build_command
from trtcmp._leaves.tuning.report import RECIPE, Trial, Tuning
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._leaves.tuning.search import Point, Search
from trtcmp._leaves.tuning.step_recording import CannotSkipError
from trtcmp._leaves.tuning.step_search import ScheduleFitter
from trtcmp._leaves.tuning.trials import Trials, setting_of
from trtcmp._runtime.host_pipeline import host_pipeline
from trtcmp._util.console import say
from trtcmp._util.errors import InputError, some
from trtcmp._util.files import write_text

_MISSED = "It missed the target of its tuning."


def run_tuning(request: TuneRequest, bases: list[Base]) -> Tuning:
    """Search from these bases and the missing precisions, add the winner, and write the report."""
    with request.updating() as update:
        if request.reference.on_gpu:  # loading the pipeline refuses any of these that cannot fit
            host_pipeline(request.reference, [request.reference, *(base.run_config for base in bases)])
        fitter, builder = _fitter(request), TrialBuilder(request, update)
        steps = _step_counts(request, fitter)
        bases = [*bases, *new_bases(request, bases, builder)]
        if not bases:
            raise InputError(_no_base(request))
        trials = Trials(request, update, builder, bases, fitter)
        winner = _search(request, trials, steps, fitter.steps if fitter else 1)
        tuning = _summed_up(request, trials, fitter, winner)
        if winner and tuning.added:
            name, missed = request.name, tuning.verdict == "fail"
            if missed:
                request.rename_for_a_miss()
            added = trials.candidate if request.name == name else trials.variant_for(winner, final=True)
            builder.commit(added.bundle, _MISSED if missed else None)
            tuning = tuning.with_(variant=request.name, is_default=request.start is None and not missed)
        trials.remove_scratch()
    (request.out / RECIPE).unlink(missing_ok=True)  # an earlier search may have left one
    if winner:
        tuning = _with_rebuild_command(request, tuning, trials, winner)
    write_results(tuning, request.out)
    return tuning


def _fitter(request: TuneRequest) -> ScheduleFitter | None:
    """Record the reference, if steps are to be skipped. A search of everything goes on if they cannot be."""
    if not request.skips_steps or (request.point and not request.point.steps):
        return None
    try:
        return ScheduleFitter(request, setting_of(request))
    except CannotSkipError as error:
        if request.start or request.computed_steps or request.config.skip_steps:
            raise
        say(f"{error} Searching with every step.")
        return None


def _step_counts(request: TuneRequest, fitter: ScheduleFitter | None) -> list[int | None]:
    """Return the numbers of computed steps that may be chosen. None stands for all."""
    if fitter is None:
        return [None]
    counts, fixed = fitter.counts, request.computed_steps
    if (fixed and fixed not in counts) or (request.start and not counts):
        allowed = (
            f"--computed-steps must be from {counts[0]} to {counts[-1]}" if counts else "none can be skipped"
        )
        raise InputError(
            f"The loop has {counts.stop} steps, and each denoiser's first is computed: {allowed}."
        )
    return [fixed] if fixed else [*counts] if request.start else [*counts, None]


def _no_base(request: TuneRequest) -> str:
    if request.point:
        return (
            f"--point starts from {request.point.base}, which this bundle neither has nor can build. "
            "Run the search again."
        )
    return "No variant or precision is left to search. Allow more with --precision or --min-quantized."


def _search(request: TuneRequest, trials: Trials, steps: list[int | None], loop_steps: int) -> Point | None:
    """Return the point to add, whose confirmation is then the last one, or None if no point will do."""
    speed, must_add = trials.speed, bool(request.start or request.point)
    cost = speed.work if request.start else speed.time
    search = Search(cost, request.min_psnr_db, loop_steps, math.inf if must_add else 1)

    def offer(base: Base, kept: list[int]) -> None:
        gains_db = predicted_gains_db(base.ranking.groups, base.ranking.keepable) if base.ranking else [0.0]
        points = (Point(base.label, count, computed) for count in kept for computed in steps)
        search.add(points, gains_db if base.is_quantized else None)

    if must_add:
        (base,) = trials.bases.values()
        ranks_layers = bool(request.point.kept) if request.point else request.tunes_layers
        offer(base, kept := _rank(request, base, speed.card) if ranks_layers else [0])
        if ranks_layers and not request.point:  # the report starts from the variant as it is
            untuned = Point(base.label, 0, steps[0])
            score = trials.score(untuned, "search" if request.has_target else "confirmation")
            search.tried |= {untuned: score} if len(kept) > 1 else {}
    else:
        for base in trials.bases.values():
            offer(base, [0])
            if base.is_quantized or base.variant.ranks > 1:
                search.tried[Point(base.label)] = trials.score(Point(base.label))
        search.explore(trials.score)
        for base in sorted(trials.bases.values(), key=lambda base: cost(Point(base.label))):
            if not (base.is_quantized and search.layers_could_help(base.label)):
                continue
            if reason := base.why_layers_are_fixed():
                say(f"Leaving the layers of {base.label} as they are. {reason}")
                continue
            offer(base, _rank(request, base, speed.card))
            search.explore(trials.score)
    winner = search.settle(trials.score, trials.confirm)
    if winner and trials.last_confirmed != (first := (winner, list(search.confirmed).index(winner))):
        trials.confirm(*first)
    return winner


def _rank(request: TuneRequest, base: Base, card: Card | None) -> list[int]:
    """Rank a base's layers, and return how many groups from the top of the ranking may be kept."""
    config = request.config
    if reason := base.why_layers_are_fixed():
        raise InputError(reason)
    samples = request.samples("fitting", config.rank_samples)
    ranking = base.ranking = rank_layers(
        base.run_config, samples, config.groups, card=card, prompts_given=config.prompts is not None
    )
    allowed = [
        n for n in range(ranking.keepable + 1) if base.quantized_share(n) >= (config.min_quantized or 0)
    ]
    first = min(ranking.slower, allowed[-1])
    if names := [name for group in ranking.groups[:first] for name in group.layers]:
        say(f"Keeping in 16 bits, as estimated to be no faster in 8: {some(names)}")
    if config.min_quantized and not request.has_target:
        # A budget alone needs no search. The groups that make the most of it move to the top.
        others = within_budget(ranking.groups[first:], ranking.keepable - first, config.min_quantized)
        # A budget of NVFP4 says nothing of how much FP8 may go.
        chosen = [
            *ranking.groups[:first],
            *(group for group in others if base.bits == 8 or group.to_bits == 8),
        ]
        rest = [group for group in ranking.groups if group not in chosen]
        base.ranking, allowed, first = replace(ranking, groups=chosen + rest), [len(chosen)], 0
    if request.point:
        if request.point.kept > allowed[-1]:
            raise InputError(
                f"--point keeps {request.point.kept} groups of layers, but at most {allowed[-1]} of "
                f"{base.label}'s can be kept. Copy the whole command from tune.html."
            )
        return [request.point.kept]
    return allowed[first:]


def _summed_up(
    request: TuneRequest, trials: Trials, fitter: ScheduleFitter | None, winner: Point | None
) -> Tuning:
    result = trials.done[-1] if winner else None
    control = trials.equal_cost_trial() if winner else None
    gain_db = _gain_db(result, control) if result and control else None
    # Whoever asks for skipped steps alone is better off with fewer steps, if those are clearly closer.
    loses = gain_db is not None and (gain_db.ci95 or [gain_db.mean])[-1] <= 0
    made_no_picture = result is not None and not any(result.psnr_db_by_seed.values())
    useless = (loses or made_no_picture) and not request.tunes_layers
    base = trials.bases[winner.base] if winner else None
    ranking = base.ranking if base else None
    return Tuning(
        verdict="pass" if result and result.passed and not useless else "fail",
        bundle=str(request.bundle.root),
        out=str(request.out),
        source_variant=request.start or (winner.base if winner else None),
        variant=request.name,
        added=winner is not None and not useless,
        gate=request.limits.name if request.has_target else None,
        min_psnr_db=request.min_psnr_db,
        min_quantized=request.config.min_quantized,
        runtime=request.reference.runtime,
        judged="plan" if request.reference.on_gpu else "onnx",
        speed_basis=trials.speed.basis,
        estimated_speedup={trials.speed.card.name: result.speedup} if result and trials.speed.card else {},
        result=result,
        trials=(*trials.done, *filter(None, [control])),
        bits=base.bits if base else 8,
        work=ranking.work if ranking else None,
        ranking=tuple(ranking.groups) if ranking else (),
        returned=tuple(range(winner.kept)) if winner else (),
        steps=fitter.steps if fitter else None,
        control_steps=fitter.equal_cost_steps(winner.steps) if fitter and winner and winner.steps else None,
        control=control,
        gain_db=gain_db,
    )


def _gain_db(result: Trial, control: Trial) -> Summary:
    plain = control.psnr_db_by_seed
    return summarize(
        "gain_db", {seed: db - plain.get(seed, 0) for seed, db in result.psnr_db_by_seed.items()}
    )


def _with_rebuild_command(request: TuneRequest, tuning: Tuning, trials: Trials, winner: Point) -> Tuning:
    """Add the command that makes the winner again with no search, and write the recipe that it may need."""
    if winner.steps:
        options = request.config.flat() | {"name": request.name, "point": str(winner), "computed_steps": None}
        return tuning.with_(
            rebuild_command=request.command(options | {"skip_steps": not request.tunes_layers})
        )
    config = trials.bases[winner.base].child_config(winner.kept)
    write_text(recipe := request.out / RECIPE, f"{config.recipe.model_dump_json(indent=2)}\n")
    return tuning.with_(
        recipe_file=str(recipe), rebuild_command=build_command(request, config, trials.candidate)
    )
