"""The denoising loop in PyTorch, under Polygraphy's runner and under trtcmp, side by side in one run.

    python -m benchmarks.speed random-sdxl --folder engines/speed   (full size, with no download)
    python -m benchmarks.speed google/ddpm-cifar10-32 --folder engines/cifar-speed --scheduler ddim
    python -m benchmarks.speed BUNDLE
    python -m benchmarks.speed random-sdxl --pytorch-only           (no bundle, and no TensorRT)

A model is built into FOLDER first. The rows take turns, so all of them must fit on the GPU at once.
"""

import argparse
import copy
import os
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import trtcmp
from benchmarks import full_size_sdxl
from harness.loops import AroundLoops
from harness.torch_engine import torch_engines
from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.manifest import REFERENCE
from trtcmp._compare.timing import time_in_turns, time_stages
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.device import cuda
from trtcmp._core.loaders.loading import load_pipeline, natural_dtype
from trtcmp._core.loaders.source import resolve
from trtcmp._core.metrics.stats import speedup_interval
from trtcmp._core.pipelines.components import PipelineComponent
from trtcmp._core.pipelines.generation import generate, parameters
from trtcmp._core.pipelines.patching import replaced
from trtcmp._leaves.fused_loop.serving import FusedLoops
from trtcmp._runtime.backends import ONNXRUNTIME, TENSORRT, choose_runtime, open_engines, runtime_device
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.host_pipeline import host_pipeline
from trtcmp._runtime.runner import Runner
from trtcmp._runtime.steps import hooked
from trtcmp._util import hardware
from trtcmp._util.console import say

POLYGRAPHY, PER_CALL, FUSED = "TrtRunner", "per-call graph", "fused loop"
EAGER, COMPILED = "PyTorch eager", "torch.compile"
_SPAN = "trtcmp loop"


class PolygraphyEngine:
    """TrtRunner at its best: on the same loaded plan, with inputs and outputs that stay on the GPU."""

    def __init__(self, engine, stack):
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(engine.plan.is_rtx))
        from polygraphy.backend.trt import TrtRunner

        self.signature = engine.signature
        self._runner = stack.enter_context(TrtRunner(engine.plan.engine, allocation_strategy="profile"))

    def run(self, inputs):
        feeds = {
            s.name: inputs[s.name].to(cuda.device(), getattr(torch, s.dtype)).contiguous()
            for s in self.signature.inputs
        }
        cuda.synchronize()  # it runs on a stream of its own
        return dict(self._runner.infer(feeds, copy_outputs_to_host=False, check_inputs=False))


class GraphedEngine:
    """One CUDA graph for each call of a module, as trtcmp has for each call of a plan."""

    def __init__(self, engine):
        self._engine, self._graph, self.signature = engine, None, engine.signature

    def run(self, inputs):
        if self._graph is None:
            self._inputs = {name: tensor.to(cuda.device(), copy=True) for name, tensor in inputs.items()}
            self._graph = cuda.capture(lambda: self._engine.run(self._inputs))
        for name, buffer in self._inputs.items():
            buffer.copy_(inputs[name], non_blocking=True)
        self._graph.replay()
        return self._graph.result


def compiled(pipeline, names, mode):
    """A context in which the pipeline's denoisers are compiled."""
    modules = [PipelineComponent(name).module(pipeline) for name in names]
    forwards = [torch.compile(module.forward, mode=mode) for module in modules]

    def call(forward, *args, **kwargs):  # under CUDA graphs, a second call overwrites the first one's result
        return tree_map_only(torch.Tensor, torch.clone, forward(*args, **kwargs))

    @contextmanager
    def context():
        with ExitStack() as stack:
            for module, forward in zip(modules, forwards, strict=True):
                stack.enter_context(replaced(module, "forward", partial(call, forward)))
            yield

    return context


def row_setups(stack, pipeline, sampling, sample, bundle, runtime, compile_mode):
    """For each row, a function that gives the context to run it in; or the reason that it cannot run."""
    modules, opened = torch_engines(pipeline, sampling, sample), {}

    def served(engines, loop):
        runner = Runner(pipeline, engines, sampling, FusedLoops(loop))
        stack.callback(runner.loops.clear)
        return runner.serving

    def engines_of(variant):
        if variant not in opened:
            opened[variant] = stack.enter_context(open_engines(bundle, variant, runtime))
        return opened[variant]

    def ours(variant, loop):
        return served(engines_of(variant), loop)

    def polygraphy(variant):
        return served(
            {name: PolygraphyEngine(one, stack) for name, one in engines_of(variant).items()}, "pipeline"
        )

    def torch_per_call():
        return served({name: GraphedEngine(one) for name, one in modules.items()}, "pipeline")

    rows = {
        EAGER: lambda: nullcontext,
        COMPILED: "turned off"
        if compile_mode == "none"
        else partial(compiled, pipeline, modules, compile_mode),
        f"PyTorch, {PER_CALL}": torch_per_call if runtime == TENSORRT else "needs an NVIDIA GPU",
        f"PyTorch, {FUSED}": partial(served, modules, "fused"),
    }
    for variant in bundle.manifest.variants if bundle else ():
        on_plans = {
            POLYGRAPHY: partial(polygraphy, variant),
            PER_CALL: partial(ours, variant, "pipeline"),
            FUSED: partial(ours, variant, "fused"),
        }
        for name, setup in on_plans.items():
            rows[f"{variant}, {name}"] = setup if runtime == TENSORRT else "needs an NVIDIA GPU"
        for loop in ("pipeline", "fused") if runtime == ONNXRUNTIME else ():
            rows[f"{variant}, ONNX Runtime, {loop} loop"] = partial(ours, variant, loop)
    return rows


def time_row(pipeline, make_batch, on_gpu):
    return time_stages(pipeline, make_batch, on_gpu)[1]


def profile_loop(pipeline, make_batch):
    """The profiler's events on the host, from the loop's beginning to its end."""
    with torch.profiler.profile() as profile, ExitStack() as span:
        begin = lambda steps: span.enter_context(torch.profiler.record_function(_SPAN))  # noqa: E731
        with hooked(pipeline, AroundLoops(begin, span.close)):
            make_batch()
    events = [
        (e.time_range, e.name) for e in profile.events() if e.device_type == torch.autograd.DeviceType.CPU
    ]
    spans = [when for when, name in events if name == _SPAN]
    inside = [
        (when.start, name) for when, name in events if any(s.start <= when.start <= s.end for s in spans)
    ]
    return [name for _, name in sorted(inside)]


def count_calls(names):
    """Graph launches; waits of the host; and those of the waits that come after the first launch."""
    launches = [index for index, name in enumerate(names) if "GraphLaunch" in name]
    waits = [index for index, name in enumerate(names) if name.startswith("cu") and "Synchronize" in name]
    return len(launches), len(waits), sum(index > launches[0] for index in waits) if launches else None


def speedup(times, row, over):
    before, after = times[over].latency, times[row].latency
    interval = speedup_interval(before.runs_ms, after.runs_ms, paired=True)
    ratio = before.mean_ms / after.mean_ms
    return ratio, f"{ratio:.2f}x" + (" ({:.2f} to {:.2f})".format(*interval) if interval else "")


def print_targets(times, variants):
    targets = [
        (f"fp8, {FUSED}", f"{REFERENCE}, {FUSED}", 1.5, "SDXL at 1024 px"),
        (f"fp8, {FUSED}", COMPILED, 2.0, "SDXL at 1024 px"),
    ]
    for least, where in ((1.0, "any model"), (1.2, "a launch-bound model")):
        targets += [(f"{name}, {FUSED}", f"{name}, {PER_CALL}", least, where) for name in variants]
    print("\n| Target | Over | At least | Set for | In this run |\n|---|---|---|---|---|")
    for row, over, least, where in targets:
        outcome = "not measured"
        if row in times and over in times:
            ratio, text = speedup(times, row, over)
            outcome = f"{text}, {'met' if ratio >= least else 'missed'}"
        print(f"| {row} | {over} | {least}x | {where} | {outcome} |")


def random_sdxl():
    return full_size_sdxl.make_pipeline()


def unbuilt_pipeline(model, device):
    if model == "random-sdxl":
        with device:
            return random_sdxl()
    source = resolve(model)
    dtype = natural_dtype(source) if cuda.on_gpu(device) else "float32"
    return load_pipeline(source, getattr(torch, dtype)).to(device)


def sampling_options(options):
    names = ("height", "width", "num_inference_steps", "scheduler", "batch_size")
    return {name: getattr(options, name) for name in names}


def bundle_for(options):
    if Path(options.model, "manifest.json").is_file():
        return open_bundle(options.model)
    model, calibration = options.model, {"calibration_size": options.calibration_size}
    if model == "random-sdxl":
        model = options.folder / "random-sdxl"
        if not (model / "model_index.json").exists():
            random_sdxl().save_pretrained(model)
        # Random weights have no quality to keep.
        calibration = {"calibration_size": 1, "calibration_steps": 1}
        calibration |= {"calibration_height": 128, "calibration_width": 128}
    chosen = sampling_options(options) | {"precision": options.precision}
    return open_bundle(trtcmp.build(model, options.folder / "bundle", **chosen, **calibration))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Hub id, a folder, a bundle, or random-sdxl")
    parser.add_argument("--folder", type=Path, default=Path("engines/speed"))
    parser.add_argument("--precision", help="by default, that of trtcmp build")
    parser.add_argument("--scheduler")
    for name, default in {
        "height": None,
        "width": None,
        "batch-size": None,
        "num-inference-steps": 20,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name, default in {"calibration-size": 4, "warmup-runs": 3, "measure-runs": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--compile-mode", default="max-autotune", help="torch.compile's, or none")
    parser.add_argument("--pytorch-only", action="store_true", help="build nothing, and leave out the plans")
    options = parser.parse_args(arguments)

    runtime, gpu = choose_runtime("auto"), hardware.find_gpu()
    if options.pytorch_only:
        bundle, model, sampling = None, options.model, Sampling().updated(sampling_options(options))
        pipeline = unbuilt_pipeline(model, runtime_device(runtime))
    else:
        bundle = bundle_for(options)
        model, sampling = bundle.manifest.source.model, bundle.manifest.sampling
        pipeline = host_pipeline(RunConfig(bundle, REFERENCE, sampling, runtime, eager=True))
    prompt = "a lighthouse at dusk" if "prompt" in parameters(pipeline) else None
    batch = [Sample(index, index, prompt) for index in range(sampling.batch_size)]

    def make_batch(context, scheduler):  # each row has its own, as a scheduler keeps traces of its last run
        with replaced(pipeline, "scheduler", scheduler), context():
            return generate(pipeline, sampling, batch)[0].frames

    with ExitStack() as stack:
        rows = row_setups(stack, pipeline, sampling, batch[0], bundle, runtime, options.compile_mode)
        makers, images = {}, {}
        for row, setup in rows.items():
            if callable(setup):
                say(f"Preparing {row}")
                try:
                    maker = partial(make_batch, setup(), copy.deepcopy(pipeline.scheduler))
                    images[row], makers[row] = maker(), maker
                except Exception as error:  # one row's failure must not cost the others their figures
                    rows[row] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        timers = {row: partial(time_row, pipeline, maker, bool(gpu)) for row, maker in makers.items()}
        times = time_in_turns(timers, options.warmup_runs, options.measure_runs)
        profiled = [row for row in makers if gpu and row != EAGER]  # eager SDXL's events take minutes to read
        counts = {row: count_calls(profile_loop(pipeline, makers[row])) for row in profiled}

    where = gpu.name if gpu else "a CPU, which says nothing about speed on a GPU"
    print(f"{model}, {sampling.model_dump(exclude_defaults=True)}")
    print(f"The loop, on {where}. Means of {options.measure_runs} runs in turns, with 95% intervals.\n")
    columns = ["Row", "Loop, ms", "p95, ms", "Over eager", "PSNR to eager, dB"]
    columns += ["Graph launches", "Host waits", "Waits after a launch"] * bool(gpu)
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for row, row_times in times.items():
        cells = [row, f"{row_times.latency.mean_ms:.1f}", f"{row_times.latency.p95_ms:.1f}", "-", "-"]
        if EAGER in times:
            error = max(np.square(images[row] - images[EAGER], dtype=np.float64).mean(), 1e-10)
            cells[3:] = speedup(times, row, EAGER)[1], f"{-10 * np.log10(error):.1f}"
        if gpu:
            cells += ["-" if count is None else str(count) for count in counts.get(row, (None, None, None))]
        print(f"| {' | '.join(cells)} |")
    print("", *(f"Not run: {row} ({why})" for row, why in rows.items() if row not in times), sep="\n")
    print_targets(times, bundle.manifest.variants if bundle else ["PyTorch"])


if __name__ == "__main__":
    main()
