"""Compares a candidate with its own earlier run, sample by sample."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy.special import bdtrc

from trtcmp._core.metrics.schema import Candidate, Gate, Row, SampleResult
from trtcmp._core.metrics.stats import summarize
from trtcmp._util.errors import some

DEFAULT_TOLERANCE_DB = 0.5
_GATE = "baseline"
_ALPHA = 0.025  # one-sided, for each of two tests: together they take noise for a loss at most 5% of the time
# A sample has collapsed if its squared error grew a hundredfold, and pixels no longer show the same image.
_COLLAPSE_LOSS_DB, _COLLAPSE_BELOW_DB = 20, 25
_COST_TOLERANCE = 0.05  # of the speed-up, and of the engine memory


@dataclass(frozen=True)
class Baseline:
    """An earlier run that the candidates must not fall below."""

    candidates: Mapping[str, Candidate]  # of the earlier run
    tolerance_db: float

    def gates(self, name: str, now: Candidate) -> list[Gate]:
        """Return the gate on PSNR, and those on speed and memory if the baseline measured them."""
        before = self.candidates.get(name)
        scores = psnr_by_sample(before.samples) if before else {}
        gates = [regression_gate(scores, psnr_by_sample(now.samples), self.tolerance_db)]
        if before and before.ratios.speedup:
            gates.append(_speedup_gate(before, now))
        if before and before.ratios.engine_memory:
            gates.append(_memory_gate(before, now))
        return gates

    def row_gate(self, name: str, now: Row) -> Gate:
        """Return the gate on a row's PSNR, which is not measured if the baseline lacks that row."""
        rows = self.candidates[name].rows if name in self.candidates else ()
        for before in rows:
            if (before.name, before.lora_digest) == (now.name, now.lora_digest):
                scores = psnr_by_sample(before.samples), psnr_by_sample(now.samples)
                return regression_gate(*scores, self.tolerance_db)
        detail = "the baseline has no scores of this size and adapter"
        return Gate(name=_GATE, status="not measured", limit=self.tolerance_db, detail=detail)


def _not_comparable(name: str, before: Candidate, now: Candidate) -> Gate:
    old_gpu, new_gpu = before.performance.gpu, now.performance.gpu
    detail = (
        f"the baseline ran on {old_gpu}, and this on {new_gpu}" if new_gpu and new_gpu != old_gpu else None
    )
    return Gate(name=name, status="not measured", detail=detail or "only the baseline has that figure")


def _speedup_gate(before: Candidate, now: Candidate) -> Gate:
    """Fail on a loss that is past the tolerance, and past what both runs' intervals leave to chance."""
    name, old_speedup, new_speedup = "baseline_speedup", before.ratios.speedup, now.ratios.speedup
    if not (old_speedup and new_speedup) or before.performance.gpu != now.performance.gpu:
        return _not_comparable(name, before, now)
    spreads = (ends for ends in (before.ratios.speedup_ci95, now.ratios.speedup_ci95) if ends)
    beyond_noise = math.log(old_speedup / new_speedup) > math.hypot(
        *(math.log(high / low) / 2 for low, high in spreads)
    )
    loss = 1 - new_speedup / old_speedup
    large = loss > _COST_TOLERANCE
    figures = f"{new_speedup:.2f}x against the baseline's {old_speedup:.2f}x ({-loss:+.1%})"
    outcome = _outcome(f"{_COST_TOLERANCE:.0%}", large, beyond_noise)
    return Gate(
        name=name,
        status="fail" if large and beyond_noise else "pass",
        value=loss,
        limit=_COST_TOLERANCE,
        detail=f"the speed-up is {figures}{outcome}",
    )


def _memory_gate(before: Candidate, now: Candidate) -> Gate:
    name = "baseline_memory"
    old_bytes, new_bytes = before.performance.engine_memory_bytes, now.performance.engine_memory_bytes
    if (
        not (old_bytes and new_bytes and now.ratios.engine_memory)
        or before.performance.gpu != now.performance.gpu
    ):
        return _not_comparable(name, before, now)
    growth = new_bytes / old_bytes - 1
    large = growth > _COST_TOLERANCE
    figures = (
        f"{new_bytes / 2**20:,.0f} MiB against the baseline's {old_bytes / 2**20:,.0f} MiB ({growth:+.1%})"
    )
    return Gate(
        name=name,
        status="fail" if large else "pass",
        value=growth,
        limit=_COST_TOLERANCE,
        detail=f"engine memory is {figures}{_outcome(f'{_COST_TOLERANCE:.0%}', large, beyond_noise=True)}",
    )


def _outcome(tolerance: str, large: bool, beyond_noise: bool) -> str:
    if large and not beyond_noise:
        return ", which is within noise"
    return f", which is {'more than' if large else 'within'} the tolerance of {tolerance}"


def psnr_by_sample(samples: Sequence[SampleResult]) -> dict[int, float]:
    scores = ((sample.index, (sample.metrics or {}).get("psnr_db")) for sample in samples)
    return {index: value for index, value in scores if value is not None}


def regression_gate(before: Mapping[int, float], now: Mapping[int, float], tolerance_db: float) -> Gate:
    """Fail if the mean loss is both above the tolerance and beyond noise, or if any sample collapsed."""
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
    beyond_noise = loss.ci95 is None or loss.ci95[0] > 0 or one_way
    large = loss.mean > tolerance_db and not math.isclose(loss.mean, tolerance_db, abs_tol=1e-9)
    spread = "one sample, so noise cannot be told"
    if loss.ci95:
        spread = f"+/- {loss.ci95[1] - loss.mean:.2f}, lower on {worse} of {len(losses)} samples"
    outcome = _outcome(f"{tolerance_db:g} dB", large, beyond_noise)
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
        status="fail" if collapsed or (large and beyond_noise) else "pass",
        value=loss.mean,
        limit=tolerance_db,
        detail=f"mean PSNR is {change} the baseline's ({spread}){outcome}",
    )
