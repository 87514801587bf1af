"""An SDXL-sized UNet with random weights through `trtcmp build`, to reference and FP8 plans for 1024 px.

    python -m benchmarks.full_size_build FOLDER

It needs about 25 GiB of disk. Calibration is one step at 128 px, and the control call one step at
1024 px. Memory is the resident set summed over all processes, without and with mapped files, read ten times a
second.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

GIB = 2**30


def save_pipeline(folder):
    import torch

    from benchmarks.full_size_sdxl import make_pipeline

    make_pipeline(torch.float16).save_pretrained(folder)


def total(root, measure):
    total = 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total


def memory_bytes(root):
    """Resident memory without mapped files, whose pages the kernel can drop, and then with them."""
    resident = total(root, lambda process: process.memory_info().rss)
    return total(root, lambda process: (info := process.memory_info()).rss - info.shared), resident


def cpu_s(root):
    return total(root, lambda process: sum(process.cpu_times()[:4]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    model, bundle = folder / "model", folder / "bundle"
    if not (model / "model_index.json").exists():
        maker = f"from benchmarks.full_size_build import save_pipeline; save_pipeline({str(model)!r})"
        subprocess.run([sys.executable, "-c", maker], check=True)
    weights_bytes = sum(path.stat().st_size for path in (model / "unet").glob("*.safetensors"))

    options = "--precision fp8 --recipe stock --target sm89 --height 1024 --width 1024 --calibration-size 1"
    options += " --calibration-height 128 --calibration-width 128 --calibration-steps 1"
    command = [sys.executable, "-m", "trtcmp", "build", model, "--out", bundle, *options.split()]
    build = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
    peak_bytes = (0, 0)

    def watch():
        nonlocal peak_bytes
        while build.returncode is None:
            try:
                peak_bytes = tuple(map(max, peak_bytes, memory_bytes(build)))
            except psutil.NoSuchProcess:
                return
            time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
    for line in build.stderr:
        if line.endswith("...\n"):
            peak_bytes, start_s = memory_bytes(build), cpu_s(build)
        elif re.search(r": [\d.]+ s$", line):
            peaks = " and ".join(f"{peak / GIB:.1f} GiB = {peak / weights_bytes:.2f}x" for peak in peak_bytes)
            print(f"{line.strip()}, CPU {cpu_s(build) - start_s:.0f} s, peak {peaks}", flush=True)
        else:
            print(line, end="", file=sys.stderr)
    if build.wait():
        sys.exit(build.returncode)
    files = json.loads((bundle / "manifest.json").read_text())["files"]
    reference, fp8 = (files[f"{variant}/unet.plan"]["bytes"] for variant in ("reference", "fp8"))
    print(
        f"16-bit weights {weights_bytes / GIB:.2f} GiB; plans {reference / GIB:.2f} and {fp8 / GIB:.2f} GiB"
    )
    print(f"FP8 plan / reference plan: {fp8 / reference:.3f}")


if __name__ == "__main__":
    main()
