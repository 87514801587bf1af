"""Images or video from one variant, with the time of each stage."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtcmp._bundle.model_ref import Lora
from trtcmp._compare.request import choose_samples
from trtcmp._config.commands import GenerateConfig
from trtcmp._config.sampling import Sample, Sampling, batches
from trtcmp._core.inputs.media import KEY_FRAMES_SUFFIX, save_output
from trtcmp._core.metrics.schema import Output
from trtcmp._leaves.deployment.choices import serving_config
from trtcmp._util import hardware
from trtcmp._util.console import progress
from trtcmp._util.errors import InputError, StageError
from trtcmp._util.files import require_writable, write_text
from trtcmp._util.records import Record

if TYPE_CHECKING:
    from trtcmp._core.pipelines.generation import Generated

RECORD = "generation.json"


class Generation(Record):
    """generation.json. Paths of outputs are relative to its folder."""

    format_version: int = 1
    bundle: str
    variant: str
    runtime: str
    device: str  # where the times were taken: a GPU's name, or "CPU"
    files: dict[str, str]  # path in the bundle -> sha256, of the files that ran
    loop: str
    loop_reason: str | None
    sampling: dict[str, Any]
    samples: tuple[Output, ...]
    stages_ms: tuple[dict[str, float], ...]  # one for each batch; the first includes warming up
    loras: tuple[Lora, ...] = ()  # that were swapped in


def generate_files(config: GenerateConfig) -> Generation:
    spec, out = serving_config(config), Path(config.out).expanduser()
    sampling = spec.sampling
    samples = choose_samples(sampling, config, max(sampling.batch_size, sampling.samples_per_prompt))
    _check_free(out, samples, config.force)
    from trtcmp._compare.timing import time_stages
    from trtcmp._runtime.host_pipeline import Pipelines
    from trtcmp._runtime.runner import open_runner

    pipelines = Pipelines([spec])
    samples = pipelines.checked(
        samples, prompts_given=config.prompt is not None or config.prompts is not None
    )
    gpu = hardware.find_gpu() if spec.on_gpu else None
    times: list[dict[str, float]] = []
    outputs: list[Output] = []
    with (
        open_runner(spec, pipelines.of(spec), samples) as runner,
        progress(f"Sampling {spec.name}", len(samples)) as advance,
    ):
        _remove_earlier(out)
        for batch in batches(samples, sampling.batch_size):
            generated, stages_ms = time_stages(runner.pipeline, partial(runner.generate, batch), spec.on_gpu)
            times.append(stages_ms)
            outputs += [_saved(*each, sampling, out) for each in zip(batch, generated, strict=True)]
            advance(len(batch))
    generation = Generation(
        bundle=str(spec.bundle.root),
        variant=spec.name,
        runtime=spec.runtime,
        device=gpu.name if gpu else "CPU",
        files=spec.files(),
        loop="pipeline" if runner.loops.reason else "fused",
        loop_reason=runner.loops.reason,
        sampling=sampling.model_dump(exclude_defaults=True),
        samples=tuple(outputs),
        stages_ms=tuple(times),
        loras=spec.loras,
    )
    write_text(out / RECORD, generation.model_dump_json(indent=1) + "\n")
    if failed := [output for output in outputs if output.failure]:
        raise StageError(
            f"{len(failed)} of {len(outputs)} samples failed. The first, with seed {failed[0].seed}: "
            f"{failed[0].failure}. Find the layer with `trtcmp compare --layers`."
        )
    return generation


def _saved(sample: Sample, generated: "Generated", sampling: Sampling, out: Path) -> Output:
    failure = generated.failure
    file = None if failure else save_output(generated.frames, out / f"{sample.index:04}", sampling.fps).name
    return Output.of(sample, sampling, file=file, failure=failure, blanked=generated.blanked)


def _remove_earlier(out: Path) -> None:
    """The files that the folder's record lists, and then the record. A damaged one lists none."""
    try:
        earlier = Generation.model_validate_json((out / RECORD).read_bytes()).samples
    except (FileNotFoundError, ValueError):
        earlier = ()
    for output in earlier:
        stem = out / f"{output.index:04}"
        if output.file == stem.name:  # a video's folder of frames
            previews = [Path(f"{stem}{suffix}") for suffix in (".mp4", KEY_FRAMES_SUFFIX)]
            for path in (*previews, *stem.glob("[0-9]" * 4 + ".png")):
                path.unlink(missing_ok=True)
            with suppress(OSError):
                stem.rmdir()
        elif output.file:
            stem.with_suffix(".png").unlink(missing_ok=True)
    (out / RECORD).unlink(missing_ok=True)


def _check_free(out: Path, samples: Sequence[Sample], force: bool) -> None:
    if os.path.isfile(out):  # noqa: PTH113 (which survives any name)
        raise InputError(f"{out} is a file. Give --out a folder.")
    require_writable(out, "--out")
    if not out.exists():
        return
    stems = {f"{sample.index:04}" for sample in samples}
    # A video is 0000/, 0000.mp4 and 0000.keyframes.png.
    taken = sorted(
        path for path in out.iterdir() if path.name == RECORD or path.name.partition(".")[0] in stems
    )
    if taken and not force:
        raise InputError(f"{taken[0]} exists. Give --out another folder, or pass --force to overwrite it.")
