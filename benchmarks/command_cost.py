"""What the demo's commands cost, each beside the least that its job needs. The rows take turns.

    python -m benchmarks.command_cost FOLDER builds [--rounds 1]    # the default recipe beside stock
    python -m benchmarks.command_cost FOLDER commands [--rounds 3] [--samples 8]
    python -m benchmarks.command_cost FOLDER busy    # stock, beside a busy process on each core

`commands` uses the bundle that `builds` leaves in FOLDER. Run them on a machine that is otherwise idle.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

TRTCMP = [sys.executable, "-m", "trtcmp"]
BUILD = [*TRTCMP, "build", "google/ddpm-cifar10-32", "--target", "sm89", "--scheduler", "ddim"]
BUILD += ["--num-inference-steps", "20", "--calibration-size", "4"]
# The same picture from diffusers alone. `generate` needs these libraries and this arithmetic too.
DIFFUSERS = """
import sys, diffusers
pipeline = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
if int(sys.argv[1]):
    pipeline(num_inference_steps=20)
"""


def timed(command, folder, cache="cache", until=None):
    """Return the wall and CPU seconds of a command. With `until`, it is ended once it has printed that."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    options = {"cwd": folder, "env": os.environ | {"TRTCMP_CACHE": str(folder / cache)}, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as process:
        lines = []
        for line in process.stdout:
            lines.append(line)
            if until and until in line:
                process.kill()
    if process.returncode and not (until and until in "".join(lines)):
        sys.exit("".join(lines[-30:]))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - start, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def fresh_build(folder, name, *flags):
    cache = "cache" if name == "demo" else f"{name}-cache"
    for stale in (name, cache):
        shutil.rmtree(folder / stale, ignore_errors=True)
    return timed([*BUILD, "--out", name, *flags], folder, cache)


def builds(folder, rounds):
    print("| Round | stock: wall s; CPU s | default: wall s; CPU s | CPU ratio |\n|---|--:|--:|--:|")
    for number in range(1, rounds + 1):
        stock, default = fresh_build(folder, "stock", "--recipe", "stock"), fresh_build(folder, "demo")
        cells = " | ".join("{:.1f}; {:.1f}".format(*times) for times in (stock, default))
        print(f"| {number} | {cells} | {default[1] / stock[1]:.2f} |", flush=True)


def busy(folder):
    idle_s, _ = fresh_build(folder, "stock", "--recipe", "stock")
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        busy_s, _ = fresh_build(folder, "stock", "--recipe", "stock")
    print(
        f"Idle: {idle_s:.1f} s. Beside a busy process on each core: {busy_s:.1f} s, {busy_s / idle_s:.2f}x."
    )


def commands(folder, rounds, samples):
    compare = [*TRTCMP, "compare", "demo", "--candidate", "fp8", "--samples", str(samples), "--out", "run"]
    copy_and_hash = "cp -r pack copy && find copy -type f -exec openssl sha256 {} +"
    hash_bundle = "find demo -type f -exec openssl sha256 {} +"
    load, sample = ([sys.executable, "-c", DIFFUSERS, str(count)] for count in (0, 1))
    add_variant = [*BUILD, "--out", "demo", "--precision", "int8", "--recipe", "stock", "--name"]
    rows = {
        "`compare`, with a new gate": (
            lambda turn: [*compare, "--min-psnr", str(10 + turn)],
            "`score` on the same pictures",
            [*TRTCMP, "score", "run/reference", "run/fp8"],
        ),
        "`pack`": (
            lambda _: [*TRTCMP, "pack", "demo", "--variant", "fp8", "--out", "pack"],
            "Copying and hashing its files",
            ["sh", "-c", copy_and_hash],
        ),
        "`verify`": (lambda _: [*TRTCMP, "verify", "demo"], "Hashing its files", ["sh", "-c", hash_bundle]),
        "`inspect`": (lambda _: [*TRTCMP, "inspect", "demo"], "`--help`", [*TRTCMP, "--help"]),
        "`generate`, one image": (
            lambda _: [*TRTCMP, "generate", "demo", "--out", "images"],
            "The same in diffusers",
            sample,
        ),
        "`serve`, until it is healthy": (
            lambda _: [*TRTCMP, "serve", "demo", "--port", "0"],
            "Loading it in diffusers",
            load,
        ),
        "`build`, one more variant": (
            lambda _: [*add_variant, f"extra{time.time_ns()}"],
            "Loading it in diffusers",
            load,
        ),
    }
    times = {name: [] for name in rows}
    for turn in range(rounds):
        for stale in ("pack", "copy", "images"):
            shutil.rmtree(folder / stale, ignore_errors=True)
        timed(compare, folder)  # A run is only judged again if its bundle has not changed since.
        for name, (command, _, least) in rows.items():
            times[name].append((timed(command(turn), folder, until="Serving ")[1], timed(least, folder)[1]))
    print("| Command | CPU s | The least that it needs | CPU s | Ratio |\n|---|--:|---|--:|--:|")
    for name, (_, least_name, _) in rows.items():
        ours_s, least_s = map(median, zip(*times[name], strict=True))
        print(f"| {name} | {ours_s:.2f} | {least_name} | {least_s:.2f} | {ours_s / least_s:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("part", choices=("builds", "commands", "busy"))
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--samples", type=int, default=8)
    asked = parser.parse_args()
    asked.folder.mkdir(parents=True, exist_ok=True)
    if asked.part == "builds":
        builds(asked.folder, asked.rounds or 1)
    elif asked.part == "commands":
        commands(asked.folder, asked.rounds or 3, asked.samples)
    else:
        busy(asked.folder)


if __name__ == "__main__":
    main()
