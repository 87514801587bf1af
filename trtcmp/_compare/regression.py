"""A candidate against its own earlier run, sample by sample."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy.special import bdtrc

from trtcmp._core.metrics.schema import Candidate, Gate, SampleResult
from trtcmp._core.metrics.stats import summarize
from trtcmp._util.errors import some

DEFAULT_TOLERANCE_DB = 0.5
_GATE = "baseline"
_ALPHA = 0.025  # one-sided, for each of two tests: together they take noise for a loss at most 5% of the time
# A sample has collapsed if its squared error grew a hundredfold, and pixels no longer show the same picture.
_COLLAPSE_LOSS_DB, _COLLAPSE_BELOW_DB = 20, 25
_COST_TOLERANCE = 0.05  # of the speed-up, and of the engine memory


@dataclass(frozen=True)
class Baseline:
    candidates: Mapping[str, Candidate]  # of the earlier run
    tolerance_db: float

    def gates(self, name: str, now: Candidate) -> list[Gate]:
        """Speed and memory have a gate if the baseline measured them."""
        before = self.candidates.get(name)
        scores = psnr_by_sample(before.samples) if before else {}
        gates = [regression_gate(scores, psnr_by_sample(now.samples), self.tolerance_db)]
        if before and before.ratios.speedup:
            gates.append(_speedup_gate(before, now))
        if before and before.ratios.engine_memory:
            gates.append(_memory_gate(before, now))
        return gates


def _not_comparable(name: str, before: Candidate, now: Candidate) -> Gate:
    then, here = before.performance.gpu, now.performance.gpu
    detail = f"the baseline ran on {then}, and this on {here}" if here and here != then else None
    return Gate(name=name, status="not measured", detail=detail or "only the baseline has that figure")


def _speedup_gate(before: Candidate, now: Candidate) -> Gate:
    """Fails on a loss that is past the tolerance, and past what both runs' intervals leave to chance."""
    name, then, here = "baseline_speedup", before.ratios.speedup, now.ratios.speedup
    if not (then and here) or before.performance.gpu != now.performance.gpu:
        return _not_comparable(name, before, now)
    spreads = (ends for ends in (before.ratios.speedup_ci95, now.ratios.speedup_ci95) if ends)
    real = math.log(then / here) > math.hypot(*(math.log(high / low) / 2 for low, high in spreads))
    loss = 1 - here / then
    large = loss > _COST_TOLERANCE
    outcome = _outcome(f"{_COST_TOLERANCE:.0%}", large, real)
    return Gate(
        name=name,
        status="fail" if large and real else "pass",
        value=loss,
        limit=_COST_TOLERANCE,
        detail=f"the speed-up is {here:.2f}x against the baseline's {then:.2f}x ({-loss:+.1%}){outcome}",
    )


def _memory_gate(before: Candidate, now: Candidate) -> Gate:
    name, then, here = (
        "baseline_memory",
        before.performance.engine_memory_bytes,
        now.performance.engine_memory_bytes,
    )
    if not (then and here and now.ratios.engine_memory) or before.performance.gpu != now.performance.gpu:
        return _not_comparable(name, before, now)
    growth = here / then - 1
    large = growth > _COST_TOLERANCE
    figures = f"{here / 2**20:,.0f} MiB against the baseline's {then / 2**20:,.0f} MiB ({growth:+.1%})"
    return Gate(
        name=name,
        status="fail" if large else "pass",
        value=growth,
        limit=_COST_TOLERANCE,
        detail=f"engine memory is {figures}{_outcome(f'{_COST_TOLERANCE:.0%}', large, real=True)}",
    )


def _outcome(tolerance: str, large: bool, real: bool) -> str:
    if large and not real:
        return ", which is within noise"
    return f", which is {'more than' if large else 'within'} the tolerance of {tolerance}"


def psnr_by_sample(samples: Sequence[SampleResult]) -> dict[int, float]:
    scores = ((sample.index, (sample.metrics or {}).get("psnr_db")) for sample in samples)
    return {index: value for index, value in scores if value is not None}


def regression_gate(before: Mapping[int, float], now: Mapping[int, float], tolerance_db: float) -> Gate:
    """Fails if the mean loss is both above the tolerance and beyond noise, or if any sample collapsed."""
    losses = {index: before[index] - now[index] for index in now if index in before}
    if not losses:
        detail = (
            "no sample was scored in both runs" if before else "the baseline has no scores of this variant"
        )
        return Gate(name=_GATE, status="not measured", limit=tolerance_db, detail=detail)
    loss = summarize("loss_db", losses)
    worse, better = (sum(sign * value > 0 for value in losses.values()) for sign in (1, -1))
    # One huge loss widens the t interval enough to hide a loss on every sample. A sign test sees that.
    one_way = worse > 0 and bdtrc(worse - 1, worse + better, 0.5) < _ALPHA
    real = loss.ci95 is None or loss.ci95[0] > 0 or one_way
    large = loss.mean > tolerance_db and not math.isclose(loss.mean, tolerance_db, abs_tol=1e-9)
    spread = "one sample, so noise cannot be told"
    if loss.ci95:
        spread = f"+/- {loss.ci95[1] - loss.mean:.2f}, lower on {worse} of {len(losses)} samples"
    outcome = _outcome(f"{tolerance_db:g} dB", large, real)
    collapsed = [
        f"sample {index} from {before[index]:.1f} to {now[index]:.1f} dB"
        for index, fall in losses.items()
        if fall >= _COLLAPSE_LOSS_DB and now[index] < _COLLAPSE_BELOW_DB
    ]
    if collapsed:
        outcome = f", and {len(collapsed)} collapsed: {some(collapsed)}"
    change = f"{abs(loss.mean):.2f} dB {'below' if loss.mean > 0 else 'above'}"
    return Gate(
        name=_GATE,
        status="fail" if collapsed or (large and real) else "pass",
        value=loss.mean,
        limit=tolerance_db,
        detail=f"mean PSNR is {change} the baseline's ({spread}){outcome}",
    )
