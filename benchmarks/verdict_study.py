"""How often `--gate auto` and the mean-PSNR gate `recommended` are wrong, over seeded draws of samples.

    python -m benchmarks.verdict_study FOLDER [--split held-out] [--sources toy,cifar] [--draws 200] [--cases]

The gate's limits were set on --split tuning. Report figures from held-out, which played no part in that.
A case is a pool of pictures and a change. A draw takes 8, 32 or 128 of its pairs, with replacement. Damage
is planted in all of a draw's samples, and ruin in just one. Both are planted in candidates that are close to
their references (noise of 1 level), and again in candidates that have diverged.

FOLDER keeps the pictures and their DINOv2 embeddings, so only the first call is slow.
"""

import argparse
import hashlib
import shelve
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.verdict_pictures import SIZES, SOURCES, load_pool, toy_captions
from harness import alterations
from miniatures import scenes
from trtcmp._compare.gates import threshold_gates, thresholds
from trtcmp._compare.scoring import Scoring, score_frames
from trtcmp._core.metrics import likeness, perceptual
from trtcmp._core.metrics.damage import damage_gate
from trtcmp._core.metrics.schema import SampleResult
from trtcmp._core.metrics.stats import summarize
from trtcmp._util.console import quiet_libraries

COUNTS = (8, 32, 128)
GATES = ("auto", "recommended")
_RECOMMENDED = thresholds("recommended")
_GATED_MEANS = ("psnr_db", "mae", "cosine_similarity", "relative_l2")


@dataclass
class Case:
    kind: str
    name: str
    pairs: list  # each is a SampleResult, its reference's frames and its own
    ruined: list | None = None  # the same pairs, ruined: one of these joins each draw


def scored(references, candidates):
    empty = SampleResult(index=0, seed=0, prompt=None, file=None, reference_file=None, metrics=None)
    return [
        (score_frames(empty, *pair, Scoring()), *pair) for pair in zip(references, candidates, strict=True)
    ]


def cases_of(pool):
    references = pool["reference"]
    is_video = references.shape[1] > 1

    def planted(alteration, candidates):
        return [alterations.altered(alteration, frames, 1000 + at) for at, frames in enumerate(candidates)]

    for name, alteration in alterations.HARMLESS.items():
        yield Case("harmless", name, scored(references, planted(alteration, references)))
    yield Case("harmless", "diverged", scored(references, pool["diverged"]))
    for name in sorted(pool.keys() - {"reference", "diverged"}):
        yield Case("ignored prompts", name, scored(references, pool[name]))
    bases = {"close": planted(alterations.noise(1), references), "diverged": pool["diverged"]}
    for base, candidates in bases.items():
        for name, alteration in (alterations.DAMAGE | (alterations.VIDEO_DAMAGE if is_video else {})).items():
            yield Case(f"damage, {base}", name, scored(references, planted(alteration, candidates)))
        sound = scored(references, candidates)
        for name, alteration in (alterations.RUIN | (alterations.VIDEO_RUIN if is_video else {})).items():
            yield Case(f"ruin, {base}", name, sound, scored(references, planted(alteration, candidates)))
        unrelated = scored(references, np.roll(pool["diverged"], 1, axis=0))
        yield Case(f"ruin, {base}", "an unrelated picture", sound, unrelated)


def drawn(case, count, random):
    pairs = [case.pairs[at] for at in random.integers(len(case.pairs), size=count)]
    if case.ruined:
        pairs[random.integers(count)] = case.ruined[random.integers(len(case.ruined))]
    return pairs


def auto_fails(pairs, embedding):
    """The gates of judge_quality, in the order that needs the fewest embeddings."""
    if any(sample.failure or sample.ruin for sample, _, _ in pairs):
        return True
    samples = [sample.with_(index=at) for at, (sample, _, _) in enumerate(pairs)]
    if damage_gate(samples).status == "fail":
        return True

    def embed(sample, of_reference):
        return embedding(pairs[sample.index][1 if of_reference else 2][sample.likeness.frame])

    if doubtful := likeness.unsettled(samples):
        samples = likeness.with_distances(samples, doubtful, embed)
    return any(sample.ruin for sample in samples) or likeness.likeness_gate(samples, None).status == "fail"


def recommended_fails(pairs):
    """Its limits on the means alone, without the check for ruin that every gate but `none` also makes."""
    if any(sample.failure for sample, _, _ in pairs):
        return True
    means = {name: fmean(sample.metrics[name] for sample, _, _ in pairs) for name in _GATED_MEANS}
    metrics = {name: summarize(name, {0: mean}) for name, mean in means.items()}
    return any(gate.status == "fail" for gate in threshold_gates(metrics, _RECOMMENDED))


def error_rates(case, draws, embedding):
    """The share of wrong verdicts, for each count and then each gate."""
    random, rates = np.random.default_rng(0), []
    for count in COUNTS:
        runs = (drawn(case, count, random) for _ in range(draws))
        failed = np.mean([(auto_fails(pairs, embedding), recommended_fails(pairs)) for pairs in runs], 0)
        rates += list(failed if case.kind == "harmless" else 1 - failed)
    return rates


def groups_of(source, case):
    """The rows of the summary that a case counts in. Every case of a row has the same weight."""
    if case.kind == "harmless":
        diverged = case.name == "diverged" and source in ("cifar", "toy")
        return [
            "False failures",
            f"False failures: {source}",
            *["False failures: models diverged"] * diverged,
        ]
    groups = ["False passes", f"False passes: {source}", f"False passes: {case.kind}"]
    if (case.kind, case.name) != ("ruin, diverged", "an inverted region"):
        groups.append("False passes, without inverted regions in diverged pictures")
    return groups


def remembered(store):
    embeddings = dict(store)

    def embedding(frame):
        key = hashlib.sha1(frame.tobytes()).hexdigest()
        if key not in embeddings:
            embeddings[key] = store[key] = perceptual.dinov2_embedding(frame)
        return embeddings[key]

    return embedding


def print_row(label, rates):
    print(f"| {label} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--split", choices=SIZES, default="held-out")
    parser.add_argument("--sources", default=",".join(SOURCES))
    parser.add_argument("--draws", type=int, default=200, help="of each case, at each count")
    parser.add_argument("--cases", action="store_true", help="also a row for each case")
    options = parser.parse_args()
    quiet_libraries()

    pools = {name: load_pool(options.folder, name, options.split) for name in options.sources.split(",")}
    for name, pictures in pools.get("toy", {}).items():
        right = sum(map(scenes.shows, pictures[:, 0], toy_captions(options.split)))
        print(f"The toy, {name}: {right} of {len(pictures)} pictures show their captions.")
    titles = [f"{gate}, {count}" for count in COUNTS for gate in GATES]
    print(f"\n| Wrong verdicts | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    groups = defaultdict(list)
    with shelve.open(options.folder / "embeddings") as store:
        embedding = remembered(store)
        for source, pool in pools.items():
            for case in cases_of(pool):
                rates = error_rates(case, options.draws, embedding)
                for group in groups_of(source, case):
                    groups[group].append(rates)
                if options.cases:
                    psnr_db = fmean(pair[0].metrics["psnr_db"] for pair in case.pairs if pair[0].metrics)
                    print_row(f"{source}, {case.kind}: {case.name} ({psnr_db:.1f} dB)", rates)
    for group in sorted(groups):
        print_row(f"{group} ({len(groups[group])} cases)", np.mean(groups[group], 0))


if __name__ == "__main__":
    main()
