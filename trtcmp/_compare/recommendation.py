"""Compares the candidates with each other, and says which one to use.

Of those that pass, the fastest is chosen: by measured speed, or else by the estimate. Where speed is tied or
unknown, the one that is closest to the reference is chosen.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Literal, NamedTuple

from trtcmp._compare.gates import verdict
from trtcmp._compare.regression import psnr_by_sample
from trtcmp._core.metrics.schema import Basis, Candidate, Difference, Recommendation, Report
from trtcmp._core.metrics.stats import ratios, summarize

# A lead in speed that is smaller than this is a tie. The estimate is rough, so it needs the larger lead.
_LEAST_LEAD = {"measured speed": 0.02, "estimated speed": 0.10}


class _Speeds(NamedTuple):
    """The passing candidates' speed-ups over the reference, all of one kind."""

    basis: Literal["measured speed", "estimated speed"]
    gpu: str | None
    speedups: dict[str, float]


def paired_differences(candidates: Mapping[str, Candidate]) -> tuple[Difference, ...]:
    """Subtract the PSNRs of every two candidates, on the samples that were scored for both."""
    scores = {name: psnr_by_sample(candidate.samples) for name, candidate in candidates.items()}
    differences = []
    for pair in combinations(scores, 2):
        if not (shared := sorted(scores[pair[0]].keys() & scores[pair[1]].keys())):
            continue
        first, second = sorted(pair, key=lambda name: -sum(scores[name][index] for index in shared))
        gains_db = {index: scores[first][index] - scores[second][index] for index in shared}
        differences.append(
            Difference(
                first=first,
                second=second,
                psnr_db=summarize("gain_db", gains_db),
                samples=len(shared),
                wins=sum(gain > 0 for gain in gains_db.values()),
            )
        )
    return tuple(differences)


def recommend(report: Report, require: Sequence[str] = ()) -> Recommendation:
    """Choose among the candidates that would have passed alone. The report must have its `differences`."""
    passing = {
        name: candidate
        for name, candidate in report.candidates.items()
        if verdict(report.reference, {name: candidate}, report.judged, require)[0] == "pass"
    }
    if not passing:
        return Recommendation(variant=None, basis="no pass", reason=_why_none_passes(report))
    speeds = _speeds(passing)
    fastest = _fastest(passing, speeds) if speeds else list(passing)
    choice = max(fastest, key=lambda name: _mean_psnr_db(passing[name]))
    # The difference between the choice and each other passing candidate, the closest to the reference first.
    against = {
        name: difference
        for name in sorted(passing, key=lambda name: -_mean_psnr_db(passing[name]))
        for difference in report.differences
        if {difference.first, difference.second} == {choice, name}
    }
    beaten = {name for name, gap in against.items() if gap.is_clear and gap.first == choice}
    ties = tuple(name for name in fastest if name != choice and name not in beaten)

    basis: Basis
    if len(passing) == 1:
        basis, sentences = "only pass", [f"{choice} is the only candidate that passed."]
    elif speeds and len(fastest) == 1:
        basis = speeds.basis
        sentences = [_lead_in_speed(choice, speeds), *map(_in_words, list(against.values())[:1])]
    else:
        basis = "tie" if ties else "quality"
        outcome = f"{choice} is the closest to the reference."
        if ties:
            outcome = f"This run cannot tell {_and([choice, *ties])} apart."
        rivals = [gap for name, gap in against.items() if name in (ties or fastest)]
        sentences = [_why_quality_decides(fastest, passing, speeds), outcome, *map(_in_words, rivals[:1])]
    reason = " ".join([*sentences, *_cautions(report, choice, speeds)])
    return Recommendation(variant=choice, ties=ties, basis=basis, reason=reason)


def _why_none_passes(report: Report) -> str:
    if any(gate.status == "fail" for gate in report.reference.gates):
        return "The reference does not match PyTorch, so no candidate can be judged against it."
    if all(any(gate.status == "fail" for gate in c.gates) for c in report.candidates.values()):
        return "No candidate passed its gates."
    return "No candidate passed, since something that --require names was not measured."


def _speeds(passing: Mapping[str, Candidate]) -> _Speeds | None:
    """Return measured speeds if every candidate has one, or else estimates if every candidate has one."""
    measured = {name: c.ratios.speedup for name, c in passing.items() if c.ratios.speedup}
    estimated = {name: c.estimate.speedup for name, c in passing.items() if c.estimate and c.estimate.speedup}
    first = next(iter(passing.values()))
    if len(measured) == len(passing):
        return _Speeds("measured speed", first.performance.gpu, measured)
    if len(estimated) == len(passing) and first.estimate:
        return _Speeds("estimated speed", first.estimate.gpu, estimated)
    return None


def _fastest(passing: Mapping[str, Candidate], speeds: _Speeds) -> list[str]:
    """Return the fastest candidate, and those whose speed is too close to its own to tell apart."""
    leader = max(passing, key=speeds.speedups.__getitem__)

    def is_slower(name: str) -> bool:
        if speeds.speedups[leader] / speeds.speedups[name] < 1 + _LEAST_LEAD[speeds.basis]:
            return False
        interval = ratios(passing[name].performance, passing[leader].performance).speedup_ci95
        return speeds.basis == "estimated speed" or (interval is not None and interval[0] > 1)

    return [name for name in passing if not is_slower(name)]


def _mean_psnr_db(candidate: Candidate) -> float:
    psnr = candidate.metrics.get("psnr_db")
    return psnr.mean if psnr else 0.0


def _lead_in_speed(choice: str, speeds: _Speeds) -> str:
    second = max((name for name in speeds.speedups if name != choice), key=speeds.speedups.__getitem__)
    how = "was measured as" if speeds.basis == "measured speed" else "is estimated, not measured, to be"
    return (
        f"Of the candidates that passed, {choice} {how} the fastest on one {speeds.gpu}: "
        f"{speeds.speedups[choice]:.2f}x the reference's speed, against {speeds.speedups[second]:.2f}x "
        f"for {second}."
    )


def _why_quality_decides(fastest: Sequence[str], passing: Collection[str], speeds: _Speeds | None) -> str:
    if speeds is None:
        return "Speed is not known for every candidate that passed, so quality decides."
    tied = "The candidates that passed" if len(fastest) == len(passing) else f"The fastest, {_and(fastest)},"
    return f"{tied} are tied in {speeds.basis}, so quality decides."


def _in_words(difference: Difference) -> str:
    gain = difference.psnr_db
    spread = "one sample, so there is no interval"
    if gain.ci95:
        spread = f"95% interval {gain.ci95[0]:.2f} to {gain.ci95[1]:.2f}, on {difference.samples} samples"
    chance = "" if difference.is_clear else ", which may be chance"
    return f"{difference.first} leads {difference.second} by {gain.mean:.2f} dB of PSNR ({spread}){chance}."


def _cautions(report: Report, choice: str, speeds: _Speeds | None) -> Iterator[str]:
    """Yield what should be known before the choice replaces the reference."""
    if speeds and (speedup := speeds.speedups[choice]) < 1 + _LEAST_LEAD[speeds.basis]:
        yield (
            f"Expect little or no gain in speed: the {speeds.basis} of {choice} is "
            f"{speedup:.2f}x the reference's."
        )
    if report.gate == "none":
        yield "The gate was none, so a pass says little about quality."


def _and(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}"
