"""`trtcmp serve` through 100 video jobs on loopback: are they `generate`'s, and do memory and disk stay flat?

    OMP_NUM_THREADS=1 python -m benchmarks.serve_videos

It runs a miniature Wan on a CPU, at several lengths, with storage for about 20 videos.
"""

import os
import sys
import tempfile
from pathlib import Path

import psutil

import trtcmp
from harness import building
from harness.serving import serving, until
from miniatures import video_transformers as videos

JOBS, ROUND, KEPT, MAX_GROWTH = 100, 20, 20, 1.05
LENGTHS = (5, 9, 13, 17)
OPTIONS = {"precision": "fp8", "recipe": "stock", "components": "vae_decoder", "frames_range": "5:17"}
OPTIONS |= {"height": 64, "width": 64, "num_frames": 9}


def served_files(server, requests):
    """Start all the jobs, and download each video as it finishes."""
    for job in [server.http.post("/v1/videos", json=fields).json() for fields in requests]:
        url = f"/v1/videos/{job['id']}"
        until(lambda url=url: server.http.get(url).json()["completed_at"])
        yield server.http.get(f"{url}/content").content


def main():
    requests = [
        {"prompt": f"scene {n}", "seed": n, "num_frames": LENGTHS[n % len(LENGTHS)]} for n in range(JOBS)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder, expected, wrong, usage = Path(scratch), [], 0, []
        os.environ["TRTCMP_CACHE"] = str(folder / "cache")
        videos.wan().save_pretrained(folder / "model")
        bundle = building.build(folder / "model", folder / "bundle", **OPTIONS)
        for fields in requests:
            trtcmp.generate(bundle, folder / "out", force=True, **fields)
            expected.append((folder / "out/0000.mp4").read_bytes())
        (storage := folder / "storage").mkdir()
        os.environ["TMPDIR"], room_gib = str(storage), KEPT * sum(map(len, expected)) / JOBS / 2**30
        with serving(bundle, folder / "log", "--video-storage", room_gib) as server:
            print("| Jobs | Memory, MiB | Disk, KiB |")
            for start in range(0, JOBS, ROUND):
                files = served_files(server, requests[start : start + ROUND])
                wrong += sum(file != expected[index] for index, file in enumerate(files, start))
                disk_bytes = sum(path.stat().st_size for path in storage.rglob("*") if path.is_file())
                usage.append((psutil.Process(server.process.pid).memory_info().rss, disk_bytes))
                print(
                    f"| {start + ROUND} | {usage[-1][0] / 2**20:.1f} | {disk_bytes / 2**10:.0f} |", flush=True
                )
    memory, disk = (last / first for first, last in zip(usage[0], usage[-1], strict=True))
    print(f"Files unlike generate's: {wrong} of {JOBS}.")
    print(f"Over their sizes after {ROUND} jobs, memory is {memory:.3f} and disk is {disk:.3f}.")
    sys.exit(int(wrong or max(memory, disk) > MAX_GROWTH))


if __name__ == "__main__":
    main()
