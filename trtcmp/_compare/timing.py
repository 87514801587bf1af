"""Latency on a GPU, by CUDA events."""

from collections.abc import Sequence

from trtcmp._judge import timing
from trtcmp._judge.schema import Timing
from trtcmp._models.running import generate
from trtcmp._runtime import cuda
from trtcmp._runtime.runner import Runner
from trtcmp._runtime.swap import swapped_in
from trtcmp._sampling import Sample


def measure_latency(runner: Runner, batch: Sequence[Sample], warmup_runs: int, measure_runs: int) -> Timing:
    def once() -> float:
        start = cuda.mark()
        with swapped_in(runner.pipeline, runner.variant):
            generate(runner.pipeline, runner.sampling, batch)
        return cuda.elapsed_ms(start, cuda.mark())

    return timing([once() for _ in range(warmup_runs + measure_runs)][warmup_runs:])
