"""Times one search, and then holds its choice of layers against two others at the same 8-bit share.

    python benchmarks/tune.py BUNDLE --variant int8

Every row is a real rebuild with the variant's recipe, run from its ONNX on seeds that neither
calibration nor the search saw. The other choices pass over a layer that is too large for what is left,
so all rows of a share keep the same work in 8 bits. The search adds its variant to the bundle.
"""

import argparse
import os
import random
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from unittest import mock

import trtcmp
from harness.building import stages_in_process
from trtcmp._config.commands import TuneConfig
from trtcmp._core.compiler.kernels import macs_shares
from trtcmp._core.metrics.stats import summarize
from trtcmp._leaves.ranking.rank import rank_layers
from trtcmp._leaves.tuning.bases import existing_bases
from trtcmp._leaves.tuning.budget import within_budget
from trtcmp._leaves.tuning.rebuilding import TrialBuilder
from trtcmp._leaves.tuning.report import summary
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._leaves.tuning.search import Point
from trtcmp._leaves.tuning.trials import Trials
from trtcmp._util.console import quiet_libraries

UNSEEN_SEED = 2_200_000_000  # no search gets as far
SAME_SHARE = 0.001  # how much more than tune another choice may keep in 16 bits


@contextmanager
def timed():
    """Yields a function that tells the wall and CPU time so far, with that of finished children."""
    wall, cpu = time.monotonic(), sum(os.times()[:4])
    yield lambda: f"{time.monotonic() - wall:.0f} s wall, {sum(os.times()[:4]) - cpu:.0f} s CPU"


def first_and_last(groups):
    """From both ends inwards, with as much work taken at each. `groups` are in the order that they run."""
    left, taken, order = list(groups), {0: 0.0, -1: 0.0}, []
    while left:
        end = min(taken, key=taken.get)
        order.append(left.pop(end))
        taken[end] += order[-1].macs_share
    return order


def as_much_as(chosen, order):
    lacking, taken = sum(group.macs_share for group in chosen), []
    for group in order[:-1]:  # something must stay quantized
        if group.macs_share <= lacking + SAME_SHARE:
            taken.append(group)
            lacking -= group.macs_share
    return taken


def search(options, out):
    shared = {"bundle": options.bundle, "variant": options.variant, "runtime": "onnxruntime", "out": out}
    shared["name"] = f"{options.variant}-benchmark"
    target_db = options.min_psnr
    if target_db is None:  # the search's own first trial, which it then finds saved
        with opened(shared | {"min_psnr": 1}) as (trials, base):
            target_db = round(trials.score(Point(base.label)).psnr_db + options.gain, 1)
    print(summary(trtcmp.tune(min_psnr=target_db, **shared)))
    return shared


@contextmanager
def opened(options):
    """Yield the trials of a search with these options, and the variant that it starts from."""
    request = TuneRequest(TuneConfig.read(**options))
    with request.updating() as update:
        (base,) = existing_bases(request)
        base.ranking = rank_layers(base.run_config, request.samples("fitting", 2), request.config.groups)
        yield Trials(request, update, TrialBuilder(request, update), [base], None), base


def compare_choices(shared, options):
    with (
        opened(shared | {"min_psnr": 1, "search_samples": options.samples}) as (trials, base),
        mock.patch("trtcmp._leaves.tuning.request.FIRST_SEED", UNSEEN_SEED),
    ):
        ranking = base.ranking
        running = list(macs_shares(base.run_config.bundle.manifest, base.variant))
        in_order = sorted(ranking.groups, key=lambda group: running.index(group.ids[0]))

        def row(label, kept, tuned=None):
            base.ranking = replace(ranking, groups=kept)
            with timed() as took:
                trials.score(Point(base.label, len(kept)))
            trial, lead = trials.done[-1], ""
            if tuned:
                pairs = {seed: tuned[seed] - psnr_db for seed, psnr_db in trial.psnr_db_by_seed.items()}
                paired = summarize("gain_db", pairs)
                lead = "{:+.2f} ({:+.2f} to {:+.2f})".format(paired.mean, *paired.ci95)
            cells = [label, f"{trial.quantized_share:.1%}", trial.returned_layers]
            cells += [f"{trial.psnr_db.mean:.2f}", f"{trial.psnr_db.min:.2f}", lead, took()]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            return trial.psnr_db_by_seed

        print(
            "\n| Choice | 8-bit share | Layers kept in 16 bits | PSNR dB | Worst | tune's lead (95%) | Time |"
        )
        print("|---|---|---|---|---|---|---|", flush=True)
        row(base.label, [])
        for share in options.shares:
            chosen = within_budget(ranking.groups, ranking.keepable, share)
            tuned = row("tune", chosen)
            shuffled = (
                random.Random(f"{share} {n}").sample(in_order, len(in_order)) for n in range(options.draws)
            )
            others = chain(
                (("random", order) for order in shuffled), [("first and last", first_and_last(in_order))]
            )
            for label, order in others:
                row(label, as_much_as(chosen, order), tuned)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--variant", default="int8")
    parser.add_argument("--min-psnr", type=float, help="default: the variant's own PSNR plus --gain")
    parser.add_argument("--gain", type=float, default=3.0, help="dB")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.9, 0.75, 0.5])
    parser.add_argument("--samples", type=int, default=96, help="pairs differ by 2 to 3 dB by chance")
    parser.add_argument("--draws", type=int, default=2, help="random choices at each share")
    parser.add_argument("--out", help="keep the search's recipe and report here")
    options = parser.parse_args()
    if options.samples < 2:
        parser.error("--samples must be 2 or more")
    quiet_libraries()
    with tempfile.TemporaryDirectory() as scratch, timed() as elapsed:
        shared = search(options, options.out or Path(scratch, "tuning"))
        print(f"\nOne search, on {os.cpu_count()} cores: {elapsed()}", flush=True)
        # These rows' times are not the result, so they need not pay for each child's imports.
        with stages_in_process():
            compare_choices(shared, options)
        print(f"\nIn all: {elapsed()}")


if __name__ == "__main__":
    main()
