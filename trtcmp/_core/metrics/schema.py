"""report.json. A missing figure is None, with a reason beside it. Paths are relative to the run."""

from dataclasses import asdict, replace
from typing import Any, Literal, Self

from pydantic import Field

from trtcmp._bundle.model_ref import Fingerprint
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.compiler.kernels import KernelSummary
from trtcmp._util.records import Record

FORMAT_VERSION = 1
NOTHING_COMPARED = "no sample could be compared"


class Summary(Record):
    mean: float
    min: float
    max: float
    ci95: tuple[float, float] | None  # of the mean
    ci95_reason: str | None = None
    worst_sample: int  # its index


class Output(Record):
    """What one variant made of one sample: a file, or the reason that it cannot be judged."""

    index: int
    seed: int
    prompt: str | None
    negative_prompt: str | None = None
    file: str | None  # a PNG, or a video's folder of PNG frames
    failure: str | None = None  # "NaN in unet's output at step 3"
    blanked: bool = False  # by the pipeline's safety checker

    @classmethod
    def of(cls, sample: Sample, sampling: Sampling, **outcome: Any) -> Self:
        return cls(**asdict(replace(sample, negative_prompt=sampling.negative_for(sample))), **outcome)


class Likeness(Record):
    """Whether a sample is still its reference's picture."""

    frame: int  # the least alike one, which the other fields describe
    layout: float  # the distance between where the two put their colours: about 1 for unrelated pictures
    settled: bool  # whether pixels alone show that it is
    dinov2: float | None = None  # measured only where they do not, and the gate needs to know
    relative: float | None = None  # that distance, from 0 (the noise floor) to 1 (an unrelated sample)


class SampleResult(Output):
    reference_file: str | None
    metrics: dict[str, float | None] | None  # None with `failure` or `blanked`
    worst_frame: int | None = None  # of a video
    ruin: str | None = None  # what ruins it, such as "is nearly black"
    changes: dict[str, float] = Field(default_factory=dict)  # of its traits, if its error can be seen
    likeness: Likeness | None = None  # None where pixels show it to be ruined

    @property
    def title(self) -> str:
        """What a message calls it."""
        return f"sample {self.index}"


class Gate(Record):
    name: str
    status: Literal["pass", "fail", "not measured"]
    value: float | None = None
    limit: float | None = None
    detail: str


class Timing(Record):
    runs_ms: tuple[float, ...]
    mean_ms: float
    median_ms: float
    p95_ms: float


class Performance(Record):
    """Measured on `gpu` and nowhere else: without one, `reason` says so and only `plan_bytes` is set."""

    gpu: str | None = None
    reason: str | None = None
    latency: Timing | None = None  # of the denoising loop, for one batch
    stages: dict[str, Timing] = Field(default_factory=dict)  # text_encoding, loop, step, decoding, total
    warmup_ms: float | None = None
    alternated: bool = False  # whether the variants took turns while they were timed
    engine_memory_bytes: int | None = None
    streamed_bytes: int = 0  # weights that did not fit on the GPU, and are not in the figure above
    peak_device_bytes: int | None = None  # from NVML
    plan_bytes: int | None = None


class Ratios(Record):
    """Candidate over reference. The reason for a None is in `performance`."""

    latency: float | None = None
    latency_median: float | None = None
    latency_p95: float | None = None
    speedup: float | None = None  # reference over candidate
    speedup_ci95: tuple[float, float] | None = None
    engine_memory: float | None = None
    peak_device: float | None = None
    plan_size: float | None = None


class Control(Record):
    """One stored call, replayed on the reference and held against PyTorch's output."""

    component: str
    call: int
    relative_l2: float | None  # None where the output is not finite
    tolerance: float


class RankMemory(Record):
    engine_memory_bytes: int | None  # of the denoisers. This and the next are measured only on a GPU.
    peak_device_bytes: int | None
    peak_host_bytes: int  # of the process so far. Rank 0's also holds the pipeline, and ran the other sides.


class Ranks(Record):
    """How one sample was spread over processes."""

    count: int
    context_parallel: int
    cfg_parallel: bool
    exchanged_bytes_per_step: int | None  # sent by all ranks, in a step that calls the denoiser
    exchanged_reason: str | None = None
    memory: tuple[RankMemory, ...]


class Side(Record):
    """One variant as it ran."""

    bundle: str
    variant: str
    precision: str
    files: dict[str, str]  # path in the bundle -> sha256, of the files that ran
    fingerprint: Fingerprint = Fingerprint()  # of the model that they ran in
    loop: Literal["fused", "pipeline"]
    loop_reason: str | None = None  # why it is not fused
    performance: Performance
    engine_calls: int | None = None  # of the denoisers, for one sample
    schedule: str | None = None  # the hash of its skipped steps, which is among `files` too
    kernels: dict[str, KernelSummary] = Field(default_factory=dict)  # of each component with a listing
    ranks: Ranks | None = None  # None for one process


class EndToEnd(Record):
    """One whole sample of the reference, against the one that the source pipeline made at build."""

    psnr_db: float | None = None
    reason: str | None = None


class Reference(Side):
    controls: tuple[Control, ...] = ()
    end_to_end: EndToEnd | None = None
    noise_floor: dict[str, Summary] | None = None  # its images against PyTorch's, on request
    noise_floor_dinov2: float | None = None  # what `same_picture` counts from
    gates: tuple[Gate, ...] = ()


class LayerDiff(Record):
    """`own_*` is the error that the layer adds to the reference's input."""

    name: str
    component: str
    precision: str
    own_sqnr_db: float | None
    own_cosine: float | None
    own_relative_l2: float | None
    own_max_abs: float | None
    clipped_share: float | None
    accumulated_sqnr_db: float | None = None  # the error that has reached it
    accumulated_at: str | None = None  # where that was probed: the layer's input, or a block's output
    fault: str | None = None  # NaN, infinity or an FP16 overflow


class LayerSummary(Record):
    matched: int
    calls: tuple[int, ...]
    first_fault: str | None = None
    probe_relative_l2: float | None = None  # a probed engine's output against the shipped one's
    probe_agrees: bool | None = None
    results_files: tuple[str, ...] = ()  # Polygraphy's own
    suggestion: str | None = None  # a value for --ignored-layers


class DriftStep(Record):
    """Relative L2 at one step."""

    step: int
    timestep: float | None
    denoiser_error: float | None  # on the reference's input
    latent_drift: float | None  # of the candidate's own trajectory
    plan_vs_onnx: float | None = None  # on a GPU only


class PlainSampling(Record):
    """The control of a variant that skips steps: its engines with fewer steps, on the same samples."""

    steps: int
    engine_calls: int | None
    psnr_db: Summary | None
    beaten: bool


class Candidate(Side):
    metrics: dict[str, Summary | None]
    metrics_reason: str | None = None
    samples: tuple[SampleResult, ...]
    gates: tuple[Gate, ...]
    ratios: Ratios
    control: PlainSampling | None = None
    slow_causes: tuple[str, ...] = ()
    layers: tuple[LayerDiff, ...] = ()
    layer_summary: LayerSummary | None = None
    drift: tuple[DriftStep, ...] = ()


class NextStep(Record):
    """What to run after a failure."""

    purpose: str
    command: str


class Report(Record):
    format_version: int = FORMAT_VERSION
    verdict: Literal["pass", "fail"]
    reason: str
    runtime: str
    judged: Literal["plan", "onnx"]
    notes: tuple[str, ...] = ()
    model: str | None
    gate: str
    sampling: dict[str, Any]
    inputs: dict[str, str] = Field(default_factory=dict)  # hashes of the source model and of sampling's files
    commands: tuple[str, ...] = ()  # that reproduce this run
    versions: dict[str, str]
    reference: Reference
    candidates: dict[str, Candidate]
    unscored: dict[str, str] = Field(default_factory=dict)  # variants that could not run here, and why
    folder: str | None = None  # where the run was written, as --out gave it
    next_step: NextStep | None = None
