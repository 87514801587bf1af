"""Time and memory of `trtcmp compare` at 500 and 5,000 samples, on the smallest miniature with one step.

Run from the checkout's root: python -m benchmarks.scale [COUNT ...]
Each count is a new process with an empty cache. Its imports, and a first small compare, are not timed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MAX_MEMORY_RATIO = 1.2


def measure(bundle: str, folder: str, count: int) -> dict[str, float]:
    import trtcmp

    def timed(out: str, samples: int) -> tuple[float, float]:
        cpu, wall = time.process_time(), time.perf_counter()
        report = trtcmp.compare(bundle, Path(folder, out), samples=samples, runtime="onnxruntime")
        assert sum(one.metrics is not None for one in report.candidates["int8"].samples) == samples
        return time.process_time() - cpu, time.perf_counter() - wall

    timed("warm-up", 1)
    fixed_cpu_s, fixed_wall_s = timed("few", 32)  # enough to fill the page's cards, which are a fixed cost
    cpu_s, wall_s = timed("run", count)
    # Not ru_maxrss, which starts from the peak of the parent.
    status = Path("/proc/self/status").read_text()
    peak_mib = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    return {
        "CPU, s": cpu_s,
        "wall, s": wall_s,
        "CPU per added sample, ms": 1000 * (cpu_s - fixed_cpu_s) / (count - 32),
        "wall per added sample, ms": 1000 * (wall_s - fixed_wall_s) / (count - 32),
        "peak memory, MiB": peak_mib,
    }


def main(counts: list[int]) -> None:
    from harness import building
    from miniatures import unets

    columns = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"TRTCMP_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1"}
        unets.ddpm().save_pretrained(f"{folder}/model")
        options = {"precision": "int8", "recipe": "max", "num_inference_steps": 1}
        bundle = building.build(f"{folder}/model", f"{folder}/bundle", **options)
        for count in counts:
            run_folder = f"{folder}/{count}"
            command = [sys.executable, "-m", "benchmarks.scale", "--one", str(bundle), run_folder, str(count)]
            output = subprocess.check_output(
                command, env=os.environ | {"TRTCMP_CACHE": f"{run_folder}/cache"}
            )
            columns.append(json.loads(output))
    print(f"{psutil.cpu_count()} cores, load {os.getloadavg()[1]:.1f}")
    print(f"| samples | {' | '.join(f'{count:,}' for count in counts)} | last over first |")
    for name in columns[0]:
        values = [column[name] for column in columns]
        print(
            f"| {name} | {' | '.join(f'{value:.1f}' for value in values)} | {values[-1] / values[0]:.2f}x |"
        )
    if columns[-1]["peak memory, MiB"] > MAX_MEMORY_RATIO * columns[0]["peak memory, MiB"]:
        sys.exit(f"Memory grew by more than {MAX_MEMORY_RATIO}x.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2], sys.argv[3], int(sys.argv[4]))))
    else:
        main([int(count) for count in sys.argv[1:]] or [500, 5000])
