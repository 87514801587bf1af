"""The records of report.json.

A missing figure is None, with a reason beside it. Paths are relative to the run. A field that is added needs
a default, so that the reports of earlier releases still open.
"""

from dataclasses import asdict, replace
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field, JsonValue

from trtcmp._bundle.model_ref import Fingerprint
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.compiler.estimate import Estimate
from trtcmp._core.compiler.kernels import KernelSummary
from trtcmp._util.records import Record

FORMAT_VERSION = 1
NOTHING_COMPARED = "no sample could be compared"

Basis = Literal["only pass", "measured speed", "estimated speed", "quality", "tie", "no pass"]


class Summary(Record):
    """One metric over a run's samples."""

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
    def of(cls, sample: Sample, sampling: Sampling, **outcome: object) -> Self:
        inputs = asdict(replace(sample, negative_prompt=sampling.negative_for(sample)))
        return cls.model_validate(inputs | outcome)


class Likeness(Record):
    """Whether a sample still shows the same thing as its reference."""

    frame: int  # the least alike frame, which the other fields describe
    layout: float  # the distance between where the two put their colours: about 1 for unrelated images
    settled: bool  # whether pixels alone show that it is the same image
    dinov2: float | None = None  # measured only where they do not, and the gate needs to know
    relative: float | None = None  # that distance, from 0 (the noise floor) to 1 (an unrelated sample)


class SampleResult(Output):
    """A candidate's output, scored against the reference's."""

    reference_file: str | None
    metrics: dict[str, float | None] | None  # None with `failure` or `blanked`
    worst_frame: int | None = None  # of a video
    ruin: str | None = None  # what ruins it, such as "is nearly black"
    changes: dict[str, float] = Field(default_factory=dict)  # of its traits, if its error can be seen
    likeness: Likeness | None = None  # None where pixels show it to be ruined

    @property
    def title(self) -> str:
        """The name by which a message refers to this sample."""
        return f"sample {self.index}"


class Gate(Record):
    """The outcome of one check that decides the verdict."""

    name: str
    status: Literal["pass", "fail", "not measured"]
    value: float | None = None
    limit: float | None = None
    detail: str


class Timing(Record):
    """The times of repeated runs of one stage."""

    runs_ms: tuple[float, ...]
    mean_ms: float
    median_ms: float
    p95_ms: float


class Performance(Record):
    """A variant's speed and memory, as measured on `gpu`.

    Without a GPU, `reason` says so and only `plan_bytes` is set.
    """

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
    """A candidate's figures divided by the reference's. The reason for a None is in `performance`."""

    latency: float | None = None
    latency_median: float | None = None
    latency_p95: float | None = None
    speedup: float | None = None  # reference over candidate
    speedup_ci95: tuple[float, float] | None = None
    request_speedup: float | None = None  # the same for a whole request, from the prompt to 8-bit pictures
    engine_memory: float | None = None
    peak_device: float | None = None
    plan_size: float | None = None


class GoldenCallCheck(Record):
    """A golden call, replayed on the reference and compared with PyTorch's stored output."""

    component: str
    call: int
    relative_l2: float | None  # None where the output is not finite
    tolerance: float


class RankMemory(Record):
    """The memory that one rank used."""

    engine_memory_bytes: int | None  # of the denoisers. This and the next are measured only on a GPU.
    peak_device_bytes: int | None
    peak_host_bytes: (
        int  # of the process so far. Rank 0's also holds the pipeline, and ran the other variants.
    )


class Ranks(Record):
    """How one sample was spread over processes."""

    count: int
    context_parallel: int
    tensor_parallel: int = 1
    cfg_parallel: bool
    exchanged_bytes_per_step: int | None  # sent by all ranks, in a step that calls the denoiser
    exchanged_reason: str | None = None
    memory: tuple[RankMemory, ...]


class CalibrationFacts(Record):
    """What a variant was calibrated on. Reports are shared, so it holds no prompt and no file name."""

    samples: int
    prompts: Literal["built-in", "custom"] | None  # None for a model that takes none
    prompts_digest: str
    first_seed: int
    steps: int | None
    device: str


class BuildFacts(Record):
    """How a variant was built, as its bundle recorded it."""

    recipe: str | None = None  # the nearest built-in recipe; None where trtcmp chose no scales
    recipe_changes: dict[str, JsonValue] = Field(default_factory=dict)  # the fields that differ from it
    calibration: CalibrationFacts | None = None
    foreign: bool = False  # whether another tool built its graph or its plan
    parent: str | None = None
    target: str | None = None  # of the denoiser's plan; None without one
    compiler: str | None = None  # its name and version
    quantized_share: float = 0  # the figure that `tune` and `inspect` give too


class VariantRun(Record):
    """One variant as it ran: what the reference and the candidates have in common."""

    bundle: str
    variant: str
    precision: str
    files: dict[str, str]  # path in the bundle -> sha256, of the files that ran
    fingerprint: Fingerprint = Fingerprint()  # of the model that they ran in
    loop: Literal["fused", "pipeline"]
    loop_reason: str | None = None  # why the loop is not fused
    performance: Performance
    engine_calls: int | None = None  # of the denoisers, for one sample
    schedule: str | None = None  # the hash of its skipped steps, which is among `files` too
    kernels: dict[str, KernelSummary] = Field(default_factory=dict)  # of each component with a listing
    ranks: Ranks | None = None  # None for one process
    build: BuildFacts | None = None
    estimate: Estimate | None = None  # only where no GPU timed it. No gate reads it.
    estimate_reason: str | None = None


class EndToEnd(Record):
    """A complete sample of the reference, compared with the one that eager PyTorch made at build."""

    psnr_db: float | None = None
    reason: str | None = None


class Reference(VariantRun):
    """The variant that the candidates are compared with, and the checks that it had to pass itself."""

    controls: tuple[GoldenCallCheck, ...] = ()
    end_to_end: EndToEnd | None = None
    noise_floor: dict[str, Summary] | None = None  # its images against PyTorch's, on request
    noise_floor_dinov2: float | None = None  # what `same_picture` counts from
    gates: tuple[Gate, ...] = ()


class LayerDiff(Record):
    """One layer's error. `own_*` is what the layer adds when it is given the reference's input."""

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
    error_share: float | None = None  # of what all quantized layers add to the final picture's MSE
    saving_share: float | None = None  # of what quantizing them all saves


class LayerSummary(Record):
    """What `--layers` examined, and what it advises."""

    sample: int | None = None  # the index of the one that was diagnosed
    matched: int
    calls: tuple[int, ...]
    first_fault: str | None = None
    probe_relative_l2: float | None = None  # a probed engine's output against the shipped one's
    probe_agrees: bool | None = None
    results_files: tuple[str, ...] = ()  # Polygraphy's own
    suggestion: str | None = None  # a value for --ignored-layers
    commands: tuple[str, ...] = ()  # that add a variant which follows the suggestion
    saving_unit: str | None = None  # what `saving_share` measures; None if the layers were not ranked
    expected_gain_db: float | None = None  # in mean PSNR, from following the suggestion
    gain_samples: int | None = None  # on how many samples that gain was simulated
    lost_saving: float | None = None  # the sum of the suggested layers' `saving_share`


class DriftStep(Record):
    """How far a candidate is from the reference at one denoising step, as relative L2 distances."""

    step: int
    timestep: float | None
    denoiser_error: float | None  # on the reference's input
    latent_drift: float | None  # of the candidate's own trajectory
    plan_vs_onnx: float | None = None  # on a GPU only


class EqualCostSampling(Record):
    """Equal-cost sampling, for a variant that skips steps: its engines with fewer steps and no skips."""

    steps: int
    engine_calls: int | None
    psnr_db: Summary | None
    beaten: bool


class Row(Record):
    """A candidate's quality at another size, or with an adapter of --lora-dir."""

    name: str  # such as "at 512x768 with anime". The candidate's gate of this name sums up `gates`.
    size: str | None  # WIDTHxHEIGHT
    num_frames: int | None = None  # where it differs between rows
    lora: str | None = None  # the adapter's name
    lora_digest: str | None = None  # a hash of the adapter's contents
    metrics: dict[str, Summary | None]
    metrics_reason: str | None = None
    samples: tuple[SampleResult, ...]
    gates: tuple[Gate, ...]


class Candidate(VariantRun):
    """A variant that was judged against the reference. Its metrics and samples are those of the main row."""

    metrics: dict[str, Summary | None]
    metrics_reason: str | None = None
    samples: tuple[SampleResult, ...]
    gates: tuple[Gate, ...]
    ratios: Ratios
    rows: tuple[Row, ...] = ()
    control: EqualCostSampling | None = None
    slow_causes: tuple[str, ...] = ()
    layers: tuple[LayerDiff, ...] = ()
    layer_summary: LayerSummary | None = None
    drift: tuple[DriftStep, ...] = ()

    @property
    def main_gates(self) -> list[Gate]:
        """The gates of the main row, without those that sum up the other rows."""
        row_names = {row.name for row in self.rows}
        return [gate for gate in self.gates if gate.name not in row_names]


class NextStep(Record):
    """What to run after a failure."""

    purpose: str
    command: str


class Difference(Record):
    """One candidate's PSNR minus another's, sample by sample, which cancels how hard each sample is."""

    first: str  # the one whose mean is higher
    second: str
    psnr_db: Summary
    samples: int  # that were scored for both
    wins: int  # the samples on which `first` is higher

    @property
    def is_clear(self) -> bool:
        """Whether the 95% interval shows that `first` is the closer to the reference."""
        return self.psnr_db.ci95 is not None and self.psnr_db.ci95[0] > 0


class Recommendation(Record):
    """Which candidate to use, and why. It never changes the verdict."""

    variant: str | None  # None if no candidate passed
    ties: tuple[str, ...] = ()  # the candidates that this run cannot tell from it
    basis: Basis  # what decided
    reason: str


class Report(Record):
    """The result of `compare`."""

    format_version: int = FORMAT_VERSION
    created: datetime | None = None
    verdict: Literal["pass", "fail"]
    reason: str
    runtime: str
    judged: Literal["plan", "onnx"]
    notes: tuple[str, ...] = ()
    model: str | None
    gate: str
    require: tuple[str, ...] | None = None  # what --require listed. Earlier releases did not record it.
    sampling: dict[str, Any]
    size: str | None = None  # of the main row, as WIDTHxHEIGHT
    loras: tuple[str, ...] = ()  # the files of --lora, which every row had swapped in
    inputs: dict[str, str] = Field(default_factory=dict)  # hashes of the source model and of sampling's files
    commands: tuple[str, ...] = ()  # that reproduce this run
    versions: dict[str, str]
    reference: Reference
    candidates: dict[str, Candidate]
    unscored: dict[str, str] = Field(default_factory=dict)  # variants that could not run here, and why
    folder: str | None = None  # where the run was written, as --out gave it
    next_step: NextStep | None = None
    differences: tuple[Difference, ...] = ()  # of every two candidates
    recommendation: Recommendation | None = None

    @property
    def variants(self) -> list[tuple[str, Reference | Candidate]]:
        """The reference and then the candidates, with their names. A candidate may share the reference's."""
        return [(self.reference.variant, self.reference), *self.candidates.items()]
