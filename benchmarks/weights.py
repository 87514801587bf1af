"""`trtcmp weights` beside ModelOpt's fake quantizer with exact quantiles.

    python benchmarks/weights.py speed [--model FILE] [--precision int8,fp8] [--threads 1]
    python benchmarks/weights.py memory [--gib 1.25]

Each tool runs in a fresh process. Imports are left out of both time and memory. Linux only.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

BLOCK_SHAPES = [(1536, 1536)] * 4 + [(6144, 1536), (1536, 6144)]  # one transformer block, 28M weights


def write_checkpoint(path, shapes):
    """Write heavy-tailed BF16 weights. Values repeat after 16M, so that a huge file is quick to write."""
    values = (np.random.default_rng(0).standard_t(5, 2**24) * 0.02).astype(np.float32)
    bits = (values.view(np.uint32) >> 16).astype("<u2")
    header, end = {}, 0
    for index, (rows, columns) in enumerate(shapes):
        start, end = end, end + 2 * rows * columns
        header[f"{index}.weight"] = {"dtype": "BF16", "shape": [rows, columns], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end // 2, len(bits)):
            file.write(bits[: end // 2 - start].data)


def load_trtcmp(threads):
    from trtcmp._leaves.weights.measure import measure_weights

    return lambda path, names: measure_weights(path, names, threads=threads)["formats"]


def load_modelopt(threads):
    import torch
    from modelopt.torch.quantization.config import QuantizerAttributeConfig
    from modelopt.torch.quantization.nn import TensorQuantizer
    from safetensors import safe_open

    torch.set_num_threads(threads)
    configs = {
        "int8": {"num_bits": 8, "axis": 0},
        "fp8": {"num_bits": (4, 3)},
        "int4": {"num_bits": 4, "block_sizes": {-1: 128}},
    }

    def summary(errors):
        median, p95 = np.quantile(errors, [0.5, 0.95])
        rmse = torch.from_numpy(errors).square().mean().sqrt()
        return {
            "rmse": float(rmse),
            "max_abs": float(errors.max()),
            "median": float(median),
            "p95": float(p95),
        }

    def measure(path, name):
        errors, layers = [], []
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                if key.endswith(".weight") and len(file.get_slice(key).get_shape()) >= 2:
                    weight = file.get_tensor(key).flatten(1).float()
                    quantizer = TensorQuantizer(QuantizerAttributeConfig(**configs[name]))
                    errors.append((quantizer(weight) - weight).abs_().flatten().numpy())
                    layers.append(summary(errors[-1]))
        return summary(np.concatenate(errors)) | {"layers": layers}

    return lambda path, names: {name: measure(path, name) for name in names}


def memory_mib(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def clocks_s():
    """Read the wall, CPU and user CPU clocks. The last leaves out page faults, whose cost varies widely."""
    return time.perf_counter(), time.process_time(), os.times().user


def run_here(args):
    measure = {"trtcmp": load_trtcmp, "modelopt": load_modelopt}[args.mode](args.threads)
    imports_mib, times_s = memory_mib("VmRSS"), {"wall": [], "CPU": [], "user CPU": []}
    for _ in range(args.runs):
        start = clocks_s()
        formats = measure(args.model, args.precision.split(","))
        for times, before, after in zip(times_s.values(), start, clocks_s(), strict=True):
            times.append(after - before)
    peak_mib = memory_mib("VmHWM") - imports_mib
    print(json.dumps({"times_s": times_s, "peak_mib": peak_mib, "formats": formats}))


def run_in_child(tool, label, path, args):
    options = ["--model", path, "--precision", args.precision, "--threads", args.threads, "--runs", args.runs]
    child = subprocess.run(
        [sys.executable, __file__, tool, *map(str, options)], capture_output=True, text=True
    )
    if child.returncode:
        sys.exit(child.stderr)
    result = json.loads(child.stdout.splitlines()[-1])
    clocks = ", ".join(
        f"{clock} {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"
        for clock, times in result["times_s"].items()
    )
    print(f"{label}: {clocks}, peak {result['peak_mib']:.0f} MiB above imports", flush=True)
    return result


def speed(args, scratch):
    if not args.model:
        write_checkpoint(scratch, BLOCK_SHAPES * args.blocks)
    trtcmp, modelopt = (
        run_in_child(tool, tool, args.model or scratch, args) for tool in ("trtcmp", "modelopt")
    )
    for clock, times in modelopt["times_s"].items():
        ratio = statistics.median(times) / statistics.median(trtcmp["times_s"][clock])
        print(f"ModelOpt over trtcmp, {clock}: {ratio:.1f}x")
    for key in ("rmse", "max_abs", "median", "p95"):
        gap = max(
            abs(trtcmp["formats"][name][key] / exact[key] - 1) for name, exact in modelopt["formats"].items()
        )
        print(f"{key:<8} differs by at most {gap:.4%}")


def memory(args, scratch):
    values = int(args.gib * 2**29)
    for shape in ((values // 2**13, 2**13), (1, values)):
        write_checkpoint(scratch, [shape])
        run_in_child("trtcmp", f"{shape[0]} x {shape[1]}", scratch, args)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["speed", "memory", "trtcmp", "modelopt"], help="or one tool alone")
    parser.add_argument("--model", help="speed: a safetensors file, instead of random weights")
    parser.add_argument("--blocks", type=int, default=1, help="speed: transformer blocks of random weights")
    parser.add_argument("--gib", type=float, default=1.25, help="memory: the size of the one tensor")
    parser.add_argument("--precision", default="int8,fp8", help="ModelOpt has int8, fp8 and int4 on a CPU")
    parser.add_argument("--threads", type=int, default=1, help="for both tools")
    parser.add_argument("--runs", type=int, help="default: 3 for speed, else 1")
    args = parser.parse_args()
    args.runs = args.runs or (3 if args.mode == "speed" else 1)
    if args.mode in ("trtcmp", "modelopt"):
        return run_here(args)
    print(f"{args.precision}, {args.threads} thread(s), median and range of {args.runs} run(s)")
    with tempfile.TemporaryDirectory() as folder:
        {"speed": speed, "memory": memory}[args.mode](args, Path(folder) / "model.safetensors")


if __name__ == "__main__":
    main()
