"""`trtcmp serve` under 16 clients on loopback, beside a bare loop over `trtcmp.load`, on a miniature.

Run from the checkout's root: OMP_NUM_THREADS=1 python -m benchmarks.serve_load [--requests 1000]
The two take turns in rounds of 100 requests, and every served image is held to the loop's.
On a machine that has other work, trust the ratio of CPU times, which counts all of the server's threads.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from diffusers import DiffusionPipeline

import trtcmp
from harness import building
from harness.calling import image
from harness.serving import serving
from miniatures import unets
from miniatures.adapters import random_lora

CLIENTS, ROUND = 16, 100
LORAS = ("ink", "oil", "pastel")
MIN_THROUGHPUT_RATIO, MAX_MEMORY_RATIO = 0.9, 1.05


def bare_loop(pipeline: DiffusionPipeline, requests: list[dict]) -> list[np.ndarray]:
    """Make the images with no server. The adapters are loaded already, and are switched only when needed."""
    images, active = [], None
    for request in requests:
        if (mix := (request["lora"], request["lora_scale"])) != active:
            pipeline.set_adapters(*(active := mix))
        images.append(image(pipeline, request["prompt"], seed=request["seed"]))
    return images


def random_request(rng: random.Random) -> dict:
    """Return a request's fields, with up to three adapters at full or half strength."""
    names = sorted(rng.sample(LORAS, rng.randint(0, len(LORAS))))
    return {
        "prompt": f"picture {rng.random()}",
        "seed": rng.randrange(2**31),
        "lora": names,
        "lora_scale": [rng.choice([0.5, 1.0]) for _ in names],
    }


def timed(
    process: psutil.Process, work: Callable[[], Iterable[np.ndarray]]
) -> tuple[list[np.ndarray], float, float]:
    """Run `work`, and return its images, its wall time and the CPU time of `process`."""
    cpu_s, start = sum(process.cpu_times()[:2]), time.perf_counter()
    return list(work()), time.perf_counter() - start, sum(process.cpu_times()[:2]) - cpu_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, choices=range(200, 5001, ROUND), metavar="N")
    parser.add_argument("--steps", type=int, default=10)
    args, rng = parser.parse_args(), random.Random(0)
    ratios, memory_mib, wrong = [], [], 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(CLIENTS) as clients:
        folder = Path(scratch)
        os.environ["TRTCMP_CACHE"] = str(folder / "cache")
        unets.sd15().save_pretrained(folder / "model")
        options = {"precision": "fp8", "recipe": "stock", "num_inference_steps": args.steps}
        bundle = building.build(folder / "model", folder / "bundle", swap_lora=True, **options)
        pipeline = trtcmp.load(bundle)
        image(pipeline, "warm")
        (loras := folder / "loras").mkdir()
        for seed, name in enumerate(LORAS):
            path = loras / f"{name}.safetensors"
            random_lora(unets.sd15(), ["unet", "text_encoder"], path, seed=seed)
            pipeline.load_lora_weights(path, adapter_name=name)
        with serving(bundle, folder / "log", "--lora-dir", loras) as server:
            process = psutil.Process(server.process.pid)
            print("| Requests | Loop, images/s | Server, images/s | Ratio | By CPU time | Server, MiB |")
            for done in range(ROUND, args.requests + 1, ROUND):
                requests = [random_request(rng) for _ in range(ROUND)]
                expected, loop_s, loop_cpu_s = timed(psutil.Process(), partial(bare_loop, pipeline, requests))
                served = partial(clients.map, lambda fields: server.images(**fields)[0], requests)
                actual, server_s, server_cpu_s = timed(process, served)
                wrong += sum(not np.array_equal(*pair) for pair in zip(actual, expected, strict=True))
                ratios.append((loop_s / server_s, loop_cpu_s / server_cpu_s))
                memory_mib.append(process.memory_info().rss / 2**20)
                row = (ROUND / loop_s, ROUND / server_s, *ratios[-1], memory_mib[-1])
                print(f"| {done} | {' | '.join(f'{figure:.2f}' for figure in row)} |", flush=True)
    (ratio, _), growth = np.median(ratios, axis=0), memory_mib[-1] / memory_mib[0]
    print(f"{psutil.cpu_count()} cores, load {os.getloadavg()[1]:.1f}. Images unlike the loop's: {wrong}.")
    for name, values in zip(("wall", "CPU"), np.transpose(ratios), strict=True):
        print(f"Ratio by {name} time: {np.median(values):.2f} ({min(values):.2f} to {max(values):.2f}).")
    print(f"Memory over that after {ROUND} requests: {growth:.3f}.")
    sys.exit(int(wrong or ratio < MIN_THROUGHPUT_RATIO or growth > MAX_MEMORY_RATIO))


if __name__ == "__main__":
    main()
