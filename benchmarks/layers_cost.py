"""What --layers adds to a comparison: python benchmarks/layers_cost.py BUNDLE [--samples 16]

One run, split at the call that --layers makes. CPU time includes child processes.
With --one-call: the time and the host's memory of the layer diffs alone, on a stored call of a denoiser.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

import trtcmp
from trtcmp._util.console import quiet_libraries

TARGET_SAMPLES = 16


def clocks_s() -> tuple[float, float]:
    return time.perf_counter(), sum(os.times()[:4])


def since(start: tuple[float, float]) -> list[float]:
    return [now - then for now, then in zip(clocks_s(), start, strict=True)]


def one_call(folder: str) -> None:
    from trtcmp._bundle.bundle import open_bundle
    from trtcmp._bundle.calls import golden_calls, save_groups
    from trtcmp._compare.layers import budget_bytes
    from trtcmp._leaves.diagnosis.findings import GraphFile, GraphPair
    from trtcmp._leaves.diagnosis.layers import diff_layers

    def peak_gib() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    bundle, budget = open_bundle(folder), budget_bytes(None, layers=True)
    part, recorded = next(item for item in bundle.manifest.recorded.items() if item[1].role == "denoiser")
    components = [variant.components[part] for variant in bundle.manifest.variants.values()][:2]
    pair = GraphPair(*(GraphFile(bundle.file(c.onnx), c) for c in components), recorded.layers, budget)
    with tempfile.TemporaryDirectory() as scratch:
        call = save_groups(Path(scratch, "call.safetensors"), {"input": golden_calls(bundle, part)[0].inputs})
        start, before_gib = clocks_s(), peak_gib()
        diff_layers(pair, {0: call}, Path(scratch, "own.json"), Path(scratch, "accumulated.json"))
        wall, cpu = since(start)
    macs = sum(layer.macs for layer in recorded.layers.values())
    print(f"{components[1].onnx}, a call of {macs:.3g} multiply-adds: {wall:.1f} s, {cpu:.1f} s of CPU")
    print(f"The peak grew by {peak_gib() - before_gib:.2f} GiB. The budget is {budget / 2**30:g} GiB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--samples", type=int, default=TARGET_SAMPLES)
    parser.add_argument("--candidate", default="fp8")
    parser.add_argument("--one-call", action="store_true")
    asked = parser.parse_args()
    quiet_libraries()
    if asked.one_call:
        return one_call(asked.bundle)

    start = clocks_s()
    from trtcmp._compare import compare

    added: list[float] = []
    diagnose_layers = compare.diagnose_layers

    def timed_diagnosis(*arguments):
        begun = clocks_s()
        diagnosis = diagnose_layers(*arguments)
        added.extend(since(begun))
        return diagnosis

    with (
        tempfile.TemporaryDirectory() as run,
        mock.patch.object(compare, "diagnose_layers", timed_diagnosis),
    ):
        report = trtcmp.compare(
            asked.bundle, run, candidate=asked.candidate, samples=asked.samples, layers=True
        )
        whole = since(start)
    rest = [total - part for total, part in zip(whole, added, strict=True)]

    where = report.reference.performance.gpu or f"{os.cpu_count()} CPU cores"
    print(
        f"{asked.samples} samples of reference, {', '.join(report.candidates)}; {report.runtime} on {where}"
    )
    print(f"{'':24}{'wall':>8}{'CPU':>8}")
    rows = {"the rest, s": rest, "--layers adds, s": added}
    for label, (wall, cpu) in rows.items():
        print(f"{label:24}{wall:8.1f}{cpu:8.1f}")
    print(f"{'with over without':24}{whole[0] / rest[0]:8.2f}{whole[1] / rest[1]:8.2f}")
    print(f"The target is at most 2, with {TARGET_SAMPLES} samples.")


if __name__ == "__main__":
    main()
