"""One side's samples, written to the run as they finish."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from trtcmp._console import progress
from trtcmp._judge.schema import Output
from trtcmp._media import save_output
from trtcmp._models.running import Generated
from trtcmp._sampling import Sample, Sampling, batches

Maker = Callable[[Sequence[Sample]], tuple[list[Generated], str | None]]


def make_outputs(
    make: Maker, samples: Sequence[Sample], sampling: Sampling, run: Path, label: str
) -> list[Output]:
    outputs = []
    with progress(f"Sampling {label}", len(samples)) as advance:
        for batch in batches(samples, sampling.batch_size):
            made, fault = make(batch)
            for sample, generated in zip(batch, made, strict=True):
                file, failure = None, fault
                if not np.isfinite(generated.frames).all():
                    failure = fault or "NaN or infinity in the decoded output"
                else:
                    saved = save_output(generated.frames, run / label / f"{sample.index:04}", sampling.fps)
                    file = saved.relative_to(run).as_posix()
                negative = (
                    sampling.negative_prompt if sample.negative_prompt is None else sample.negative_prompt
                )
                described = asdict(sample) | {"negative_prompt": negative}
                outputs.append(Output(**described, file=file, failure=failure, blanked=generated.blanked))
            advance(len(batch))
    return outputs
