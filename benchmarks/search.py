"""The whole search, at the quality that `stock` FP8 has with every step.

    python -m benchmarks.search FOLDER --model toy|cifar [--samples 32]
    python -m benchmarks.search FOLDER --model toy --grid [--count-multiply-adds] [--min-psnr DB]

The target is `stock` FP8's mean PSNR on a first set of unseen samples. The pick and `stock` FP8 are then both
scored on a second set. --grid also tries every point of a grid, with the search's own trials and from an
empty cache, and compares the two picks and their costs.

So small a model is estimated to gain little from 8 bits. --count-multiply-adds leaves the plans out,
which makes 8 bits count as twice as fast, as in a large model.
"""

import argparse
import os
import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import trtcmp
from harness.building import stages_in_process
from miniatures import scenes, toy
from trtcmp._config.commands import TuneConfig
from trtcmp._leaves.tuning import tuning
from trtcmp._leaves.tuning.bases import existing_bases, new_bases
from trtcmp._leaves.tuning.rebuilding import TrialBuilder
from trtcmp._leaves.tuning.report import summary
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._leaves.tuning.search import Point
from trtcmp._leaves.tuning.trials import Trials
from trtcmp._runtime.onnx_engine import OnnxEngine
from trtcmp._util.console import quiet_libraries

MODELS = {
    "toy": (toy.FOLDER, toy.SAMPLING),
    "cifar": ("google/ddpm-cifar10-32", {"scheduler": "ddim", "num_inference_steps": 20}),
}
CAPTIONS = [scene.caption for scene in scenes.UNSEEN_SCENES]
GRID_STEPS = (4, 5, 6, 7, 8, 9, 10, 12, 14, 16, None)
GRID_SAVINGS_LOST = (0, 0.1, 0.25, 0.5)  # by the layers that are kept in 16 bits


@contextmanager
def cost(cache):
    """Yield a function that tells the CPU seconds and engine calls so far. Only calibration is reused."""
    shutil.rmtree(cache, ignore_errors=True)
    shutil.copytree(Path(os.environ["TRTCMP_CACHE"], "calibration"), cache / "calibration")
    start = time.process_time()
    with (
        mock.patch.dict(os.environ, TRTCMP_CACHE=str(cache)),
        mock.patch.object(OnnxEngine, "run", _counted(OnnxEngine.run, calls := [0])),
    ):
        yield lambda: (time.process_time() - start, calls[0])


def _counted(run, calls):
    def counted(*arguments):
        calls[0] += 1
        return run(*arguments)

    return counted


def mean_psnrs_db(bundle, run, names, captions, seed, count):
    prompts = {"prompt": captions[:count]} if captions else {}
    report = trtcmp.compare(bundle, run, candidate=names, samples=count, seed=seed, gate="none", **prompts)
    return [report.candidates[name].metrics["psnr_db"].mean for name in names]


def whole_grid(options):
    """Return the trials of every point of the grid."""
    request = TuneRequest(TuneConfig.read(**options))
    with request.updating() as update:
        fitter, builder, bases = (
            tuning._fitter(request),
            TrialBuilder(request, update),
            existing_bases(request),
        )
        bases += new_bases(request, bases, builder)
        trials = Trials(request, update, builder, bases, fitter)
        for base in bases:
            allowed = tuning._rank(request, base, trials.speed.card) if base.is_quantized else [0]
            lost = {kept: sum(group.saving for group in base.kept_groups(kept)) for kept in (0, *allowed)}
            counts = {
                min(lost, key=lambda kept, share=share: abs(lost[kept] - share))
                for share in GRID_SAVINGS_LOST
            }
            for point in (Point(base.label, kept, steps) for kept in sorted(counts) for steps in GRID_STEPS):
                if point != Point("reference"):
                    trials.score(point)
    return trials.done


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=MODELS, default="toy")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--min-psnr", type=float, help="default: that of stock FP8")
    parser.add_argument("--grid", action="store_true")
    parser.add_argument("--count-multiply-adds", action="store_true")
    arguments = parser.parse_args()
    quiet_libraries()
    folder, count, (model, sampling) = arguments.folder, arguments.samples, MODELS[arguments.model]
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["TRTCMP_CACHE"] = str(folder / "cache")
    prompts, captions = {}, CAPTIONS if arguments.model == "toy" else []
    if captions:
        (folder / "captions.txt").write_text("\n".join(captions[:48]))
        prompts = {"prompts": folder / "captions.txt"}
    with stages_in_process(real_plans=not arguments.count_multiply_adds):
        calibration = {"calibration_prompts": folder / "calibration.txt"} if captions else {}
        (folder / "calibration.txt").write_text(
            "\n".join(scene.caption for scene in scenes.TRAINING_SCENES[:32])
        )
        bundle = trtcmp.build(
            model,
            folder / "bundle",
            precision="fp8",
            recipe="stock",
            target="sm89",
            **sampling,
            **calibration,
        )
        target_db = (
            arguments.min_psnr
            or mean_psnrs_db(bundle, folder / "target", ["fp8"], captions[48:], 5000, count)[0]
        )
        options = {"bundle": bundle, "min_psnr": round(target_db, 2), "runtime": "onnxruntime", **prompts}
        with cost(folder / "search-cache") as spent:
            result = trtcmp.tune(out=folder / "search", **options)
            search_s, search_calls = spent()
        print(summary(result))
        print(
            f"\nThe search took {search_s:.0f} CPU seconds and {search_calls} engine calls.",
            flush=True,
        )
        if not result.added:
            return
        stock_db, best_db = mean_psnrs_db(
            bundle, folder / "held-out", ["fp8", "best"], captions[80:], 6000, count
        )
        print(
            f"On {count} other samples, stock FP8 has {stock_db:.2f} dB and the pick {best_db:.2f}.",
            flush=True,
        )
        if arguments.grid:
            with cost(folder / "grid-cache") as spent:
                grid = whole_grid(options | {"out": folder / "grid"})
                grid_s, grid_calls = spent()
            best = max((trial for trial in grid if trial.passed), key=lambda trial: trial.speedup)
            print(
                f"The grid's best of {len(grid)} points is {best.point} at {best.speedup:.2f}x. "
                f"The pick takes {best.speedup / result.result.speedup:.1%} of its time, for "
                f"{search_s / grid_s:.1%} of the grid's {grid_s:.0f} CPU seconds and "
                f"{search_calls / grid_calls:.1%} of its {grid_calls} engine calls."
            )


if __name__ == "__main__":
    main()
