"""The CPU time and peak memory of `trtcmp score` with its default gate, on one pair of pictures of each size.

    python -m benchmarks.score_cost [--sides 256,1024,4096]

The grainy candidate goes through every check that needs no network. The moved one needs DINOv2 as well.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image


def write_pictures(folder, size):
    reference = np.array(Image.fromarray(skimage.data.astronaut()).resize((size, size)))
    grain = np.random.default_rng(0).integers(-16, 17, reference.shape, np.int8)
    pictures = {
        "reference": reference,
        "grainy": (reference.astype(np.int16) + grain).clip(0, 255).astype(np.uint8),
        "moved": np.roll(reference, size // 64, axis=1),
    }
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(folder / f"{name}.png", compress_level=1)


def cost(folder, candidate):
    command = [sys.executable, "-m", "trtcmp", "score", folder / "reference.png", folder / f"{candidate}.png"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"The {candidate} picture did not pass.")
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sides", default="256,1024,4096")
    print("| One pair | Pixels settle it | With DINOv2 |\n|---|--:|--:|")
    for size in map(int, parser.parse_args().sides.split(",")):
        with tempfile.TemporaryDirectory() as name:
            write_pictures(folder := Path(name), size)
            print(f"| {size}x{size} | {cost(folder, 'grainy')} | {cost(folder, 'moved')} |", flush=True)


if __name__ == "__main__":
    main()
