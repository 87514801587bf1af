"""What judging, writing the reports and using the page cost with 500 and with 5,000 samples.

Run from the checkout's root, with chromium on PATH: python -m benchmarks.report_scale
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.browser import open_browser
from harness.reports import judge, noisy, picture, report_of, save, with_diagnosis
from trtcmp._compare.run_folder import write_reports

PROMPT = "a lighthouse on a rocky coast at dusk, long exposure, waves turned to mist, warm light"


def measure(count: int, run: Path) -> dict[str, float]:
    figures = {}

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        figures[f"{name}, s"] = time.perf_counter() - start

    references = save(run, "reference", map(picture, range(count)), PROMPT)
    outputs = save(run, "fp8", (noisy(picture(seed), 1 + seed % 9) for seed in range(count)), PROMPT)
    with timed("judge"):
        candidate = judge(run, references, outputs)
    candidate = with_diagnosis(candidate, [f"blocks.{index}.attn.to_q" for index in range(800)])
    with timed("write all reports"):
        write_reports(report_of({"fp8": candidate}), run)
    figures["report.html, MB"] = (run / "report.html").stat().st_size / 1e6
    with open_browser(run / "profile") as tab:
        with timed("open the page"):
            tab.open(run / "report.html")
            tab.settle()
        for name, selector in (
            ("unfold the rest", ".linked summary"),
            ("sort the rest", ".linked th button"),
        ):
            with timed(name):
                tab.click(selector)
                tab.settle()
    return figures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        small, large = (measure(count, Path(folder) / str(count)) for count in (500, 5000))
    print("| | 500 samples | 5,000 samples | ratio |\n|---|--:|--:|--:|")
    for name in small:
        print(f"| {name} | {small[name]:.2f} | {large[name]:.2f} | {large[name] / small[name]:.1f} |")
