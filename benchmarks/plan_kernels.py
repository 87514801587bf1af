"""The kernels that TensorRT-RTX chooses for each variant of a bundle, read from its log. Needs no GPU.

    python benchmarks/plan_kernels.py BUNDLE [--variants int8-stock,int8-default] [--target sm89]

A correction that is free leaves these counts as they were. They say nothing of classic TensorRT.
"""

import argparse
import re
from collections import Counter

import tensorrt_rtx as trt

from trtcmp._bundle.store import open_bundle

KINDS = {"correlation": "convolutions", "gemm": "products"}


class Log(trt.ILogger):
    def __init__(self):
        super().__init__()
        self.lines = []

    def log(self, severity, message):
        self.lines.append(message)


def kernels(builder, log, onnx, target):
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, log)
    config = builder.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(trt.ComputeCapability, target.upper()), 0)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    log.lines.clear()
    if not (parser.parse_from_file(str(onnx)) and builder.build_serialized_network(network, config)):
        raise SystemExit(f"{onnx} did not compile: {log.lines[-1]}")
    found = re.findall(r"^Name: \S+, LayerType: (\w+)", "\n".join(log.lines), re.MULTILINE)
    return Counter(KINDS.get(kind, "others") for kind in found if kind not in ("wait", "signal"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--variants", help="default: all")
    parser.add_argument("--target", default="sm89")
    asked = parser.parse_args()
    bundle, log = open_bundle(asked.bundle), Log()
    builder, variants = trt.Builder(log), bundle.manifest.variants
    for name in asked.variants.split(",") if asked.variants else variants:
        for part, component in variants[name].components.items():
            counts = kernels(builder, log, bundle.file(component.onnx), asked.target)
            listed = ", ".join(f"{counts[kind]} {kind}" for kind in (*KINDS.values(), "others"))
            print(f"{name} {part}: {listed}", flush=True)


if __name__ == "__main__":
    main()
