"""`trtcmp generate`: making images or video with one variant, and timing each stage."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtcmp._bundle.model_ref import Lora
from trtcmp._compare.request import choose_samples
from trtcmp._config.commands import GenerateConfig
from trtcmp._config.sampling import Sample, Sampling, batches
from trtcmp._core.inputs.media import save_output
from trtcmp._core.metrics.schema import Output
from trtcmp._leaves.deployment.choices import serving_config
from trtcmp._leaves.deployment.output_folder import OutputFolder
from trtcmp._util import hardware
from trtcmp._util.background import in_background
from trtcmp._util.console import progress
from trtcmp._util.errors import StageError
from trtcmp._util.records import Record

if TYPE_CHECKING:
    from trtcmp._core.pipelines.generation import Generated


class Generation(Record):
    """The contents of generation.json. The outputs' paths are relative to its folder."""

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
    unskipped_reason: str | None = None  # why a variant that skips steps ran all of them


def generate_files(config: GenerateConfig) -> Generation:
    """Write each sample's image or video in the output folder, and then the record of the run."""
    run_config = serving_config(config)
    sampling = run_config.sampling
    samples = choose_samples(sampling, config, max(sampling.batch_size, sampling.samples_per_prompt))
    folder = OutputFolder(Path(config.out).expanduser(), samples, sampling, force=config.force)
    from trtcmp._compare.timing import time_stages
    from trtcmp._core.pipelines.call_checks import check_output_size
    from trtcmp._runtime.host_pipeline import Pipelines
    from trtcmp._runtime.runner import open_runner

    pipelines = Pipelines([run_config])
    samples = pipelines.checked(
        samples, prompts_given=config.prompt is not None or config.prompts is not None
    )
    gpu = hardware.find_gpu() if run_config.on_gpu else None
    times: list[dict[str, float]] = []
    outputs: list[Output] = []
    unskipped_reason = None

    def save(batch: Sequence[Sample], generated: "list[Generated]") -> None:
        outputs.extend(_saved(*pair, sampling, folder) for pair in zip(batch, generated, strict=True))

    # Only the sizes that this command changes are checked. The bundle's own are a matter for `build`.
    new_sizes = sampling.with_(
        **{name: None for name, value in run_config.bundle.sampling if getattr(sampling, name) == value}
    )
    with (
        open_runner(run_config, pipelines.of(run_config), samples) as runner,
        progress(f"Sampling {run_config.name}", len(samples)) as advance,
        in_background() as start,
    ):
        for batch in batches(samples, sampling.batch_size):
            generated, stages_ms = time_stages(
                runner.pipeline, partial(runner.generate, batch, eight_bit=True), run_config.on_gpu
            )
            if not times:  # only now, so that a refused command leaves the earlier outputs alone
                check_output_size(runner.pipeline, new_sizes, generated[0].frames.shape)
                folder.start()
            times.append(stages_ms)
            unskipped_reason = unskipped_reason or generated[0].unskipped_reason
            start(partial(save, batch, generated))
            advance(len(batch))
    generation = Generation(
        bundle=str(run_config.bundle.root),
        variant=run_config.name,
        runtime=run_config.runtime,
        device=gpu.name if gpu else "CPU",
        files=run_config.files(),
        loop="pipeline" if runner.loops.reason else "fused",
        loop_reason=runner.loops.reason,
        sampling=sampling.model_dump(exclude_defaults=True),
        samples=tuple(outputs),
        stages_ms=tuple(times),
        loras=run_config.loras,
        unskipped_reason=unskipped_reason,
    )
    folder.finish(generation.model_dump_json(indent=1) + "\n")
    if failed := [output for output in outputs if output.failure]:
        raise StageError(
            f"{len(failed)} of {len(outputs)} samples failed. The first, with seed {failed[0].seed}: "
            f"{failed[0].failure}. Find the layer with `trtcmp compare --layers`."
        )
    return generation


def _saved(sample: Sample, generated: "Generated", sampling: Sampling, folder: OutputFolder) -> Output:
    failure = generated.failure
    file = None if failure else save_output(generated.frames, folder.stem(sample.index), sampling.fps).name
    return Output.of(sample, sampling, file=file, failure=failure, blanked=generated.blanked)
