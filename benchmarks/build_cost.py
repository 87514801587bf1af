"""`trtcmp build --recipe stock` beside a plain script that does the same work once for each precision.

    python benchmarks/build_cost.py [--calibration-size 8] [--steps 20]

Both make FP16, FP8 and INT8 plans of google/ddpm-cifar10-32 for sm89, from an empty cache, in a
process of their own. The plain script checks nothing, and packs no weights.
"""

import argparse
import copy
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "google/ddpm-cifar10-32"
SKIPPED = re.compile("time_emb|conv_in|conv_out|conv_shortcut|norm_out")


def plain(folder, size, steps):
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    import diffusers
    import modelopt.torch.quantization as mtq
    import torch
    from polygraphy.backend import trt
    from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

    source = diffusers.DDPMPipeline.from_pretrained(MODEL)
    source.scheduler = diffusers.DDIMScheduler.from_config(source.scheduler.config)
    for precision, config in (("fp16", None), ("fp8", mtq.FP8_DEFAULT_CFG), ("int8", mtq.INT8_DEFAULT_CFG)):
        pipeline = copy.deepcopy(source)

        def calibrate(_, pipeline=pipeline):
            for seed in range(size):
                pipeline(generator=torch.Generator().manual_seed(seed), num_inference_steps=steps)

        if config:
            mtq.quantize(pipeline.unet, config, calibrate)
            mtq.disable_quantizer(pipeline.unet, lambda name: bool(SKIPPED.search(name)))
        for module in pipeline.unet.modules():
            if hasattr(module, "trt_high_precision_dtype"):
                module.trt_high_precision_dtype = "Half"
        onnx = str(folder / f"{precision}.onnx")
        example = (torch.randn(1, 3, 32, 32).half(), torch.ones(1))
        with torch.no_grad():
            torch.onnx.export(pipeline.unet.half(), example, onnx, dynamo=False, opset_version=20)
        network = trt.NetworkFromOnnxPath(onnx, strongly_typed=True)
        plan = trt.engine_bytes_from_network(network, CreateConfigRTX(compute_capabilities=[(8, 9)]))
        (folder / f"{precision}.plan").write_bytes(bytes(plan))


def timed(command, folder):
    """Wall and CPU seconds."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    done = subprocess.run(command, env=os.environ | {"TRTCMP_CACHE": folder}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - start, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calibration-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--plain", type=Path, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.plain:
        return plain(asked.plain, asked.calibration_size, asked.steps)

    trtcmp = [sys.executable, "-m", "trtcmp"]
    size = ["--calibration-size", str(asked.calibration_size)]
    build = [*trtcmp, "build", MODEL, "--target", "sm89", "--scheduler", "ddim", *size]
    build += ["--num-inference-steps", str(asked.steps)]
    with tempfile.TemporaryDirectory() as scratch:
        stock = [*build, "--recipe", "stock", "--out", f"{scratch}/stock"]
        rows = [
            ("trtcmp, stock", stock, "stock-cache"),
            ("the same again", stock, "stock-cache"),
            ("trtcmp --help", [*trtcmp, "--help"], "stock-cache"),
            (
                "plain script",
                [sys.executable, __file__, "--plain", scratch, *size, "--steps", str(asked.steps)],
                "none",
            ),
        ]
        times = {}
        for name, command, cache in rows:
            times[name] = wall_s, cpu_s = timed(command, f"{scratch}/{cache}")
            print(f"{name:16} {wall_s:7.2f} s wall {cpu_s:7.2f} s CPU", flush=True)
    wall, cpu = (a / b for a, b in zip(times["trtcmp, stock"], times["plain script"], strict=True))
    print(f"trtcmp, stock / plain script: {wall:.2f} wall, {cpu:.2f} CPU")


if __name__ == "__main__":
    main()
