"""Every command's config. Flags, project files, Python signatures and the manual all come from here."""

from typing import Annotated, ClassVar

from trtcmp._config.base import SAMPLING, Config
from trtcmp._config.options import (
    File,
    Files,
    Location,
    Locations,
    Loras,
    ModelOrLocation,
    Names,
    Option,
    Pairs,
    Range,
    RecipeOrName,
    Text,
    Texts,
    option,
)

MAX_SAMPLES = 1_000_000
WORST_LAYERS_SHOWN = 5
RUNTIME_VARIABLE, API_KEY_VARIABLE = "TRTCMP_RUNTIME", "TRTCMP_API_KEY"
PROJECT_FILE = Option("config", Text.PATH, "A project file, in TOML. Flags override it.", metavar="FILE")

_PROMPT_FILE = "A prompt file. Default: the built-in set."
_ONE_VARIANT = "Which variant. Default: fp8, or else the only quantized one."
_ONLY_TARGET = "Only the plans that run on this GPU, such as sm89 or l40s."


# The options that several commands share.


class BundleOptions(Config):
    bundle: File = option("A folder that `trtcmp build` or `trtcmp pack` made.", ..., positional=True)


class SourceOptions(BundleOptions):
    """For the commands that load a bundle's source model."""

    model: ModelOrLocation = option("Where the source model is, if it has moved.")
    trust_remote_code: bool | None = option(
        "Run the model's own code. Default: only if you allowed it at build.", runs_code=True
    )
    allow_pickle: bool | None = option(
        "Load pickled weights. Default: only if you allowed them at build.", runs_code=True
    )


class RunOptions(SourceOptions):
    """For the commands that run engines."""

    sampling_options: ClassVar[tuple[Option, ...]] = SAMPLING
    runtime: str = option("auto, tensorrt or onnxruntime.", "auto", variable=RUNTIME_VARIABLE)
    offload: bool = option("Keep encoders and decoder off the GPU when idle.", False)

    def bundles(self) -> list[File]:
        """Every bundle that the command names."""
        return [self.bundle]


class LoopOptions(RunOptions):
    loop: str = option(
        "pipeline (a CUDA graph for each call, which auto takes) or fused (one for all steps).", "auto"
    )


class RankOptions(LoopOptions):
    cfg_parallel: bool = option("Under torchrun, give each guidance branch its own GPU.", False)


class SampleOptions(RankOptions):
    """For the commands that make a set of samples."""

    prompt: Texts | None = option("A prompt.")
    prompts: File | None = option(_PROMPT_FILE)
    samples: int | None = option(
        "How many to make. Default: one for each given prompt, or one batch.", least=1, most=MAX_SAMPLES
    )
    seed: int = option("Sample i uses this seed plus i.", 0)
    lora: Loras | None = option("Swap this adapter in. The bundle needs --swap-lora.")


class HubOptions(Config):
    revision: str | None = option("A branch, tag or commit on the Hub.")
    weight_variant: str | None = option("Which stored weights to load, such as fp16.", metavar="TAG")


class CompilerOptions(Config):
    target: str | None = option("The GPU to compile for, such as sm89. Default: the one present, else sm89.")
    compiler: str = option("auto, tensorrt or tensorrt-rtx.", "auto")
    optimization_level: int = option("The compiler's effort, 0 to 5.", 3)
    timing_cache: File | None = option("Classic TensorRT's timing cache. Default: one in trtcmp's cache.")
    weight_streaming: bool = option("Let an engine leave on the host what does not fit.", False)
    version_compatible: bool = option("Plans that later releases of classic TensorRT can run too.", False)
    hardware_compatible: str | None = option(
        "Plans for other GPUs too: same (compute capability) or ampere-plus."
    )
    force: bool = option("Redo every stage.", False)


class QualityGateOptions(Config):
    gate: str = option("auto, recommended, good, strict or none.", "auto", metavar="NAME")
    min_psnr: float | None = option("Lowest mean PSNR.", metavar="DB")
    max_mae: float | None = option("Highest mean absolute error, in levels of 255.")
    min_cosine: float | None = option("Lowest mean cosine similarity.")
    max_relative_l2: float | None = option("Highest mean relative L2.")
    min_worst_psnr: float | None = option("Lowest PSNR of any one sample.", metavar="DB")
    min_ssim: float | None = option("Lowest mean SSIM.")
    max_lpips: float | None = option("Highest mean LPIPS. Needs the lpips extra.")
    max_dinov2: float | None = option("Highest mean DINOv2 distance.")


class GateOptions(QualityGateOptions):
    max_latency_ratio: float | None = option("Highest latency over the reference's.")
    max_memory_ratio: float | None = option("Highest engine memory over the reference's.")
    require: Names | None = option(
        "Must be measured: plan,latency,memory,baseline.", variable="TRTCMP_REQUIRE"
    )
    baseline: File | None = option("Fail on a loss of PSNR, speed or memory against this run.", metavar="RUN")
    tolerance: float | None = option("The loss of PSNR that --baseline allows. Default: 0.5.", metavar="DB")


class ScoringOptions(Config):
    views: int = option("Camera views joined along time in each video.", 1, least=1, metavar="N")
    perceptual: Names | None = option("Also compute dinov2, lpips or both.", metavar="A,B")


# The commands.


class BuildConfig(CompilerOptions, HubOptions):
    command = "build"
    sampling_options = SAMPLING
    model: ModelOrLocation = option(
        "A Hub id, a diffusers pipeline's folder, or a .safetensors file.", ..., positional=True
    )
    out: File | None = option("The bundle. Default: engines/<model>.")
    precision: Names | None = option("fp8, int8, nvfp4 or none. Default: fp8,int8, as the target allows.")
    recipe: RecipeOrName | None = option("A name (default, stock, mse, ...), a JSON file, or JSON.")
    ignored_layers: Names | None = option("Modules to keep in 16 bits: A,B or globs.")
    name: str | None = option("The variant's name. Default: its precision.")
    parent: str | None = option("Start from this variant of the bundle, and follow it when it is rebuilt.")
    calibration_prompts: File | None = option(_PROMPT_FILE)
    calibration_size: int | None = option("Samples to calibrate on.", least=1, most=MAX_SAMPLES)
    calibration_seed: int | None = option("The first one's seed. Default: 1000000000.")
    calibration_height: int | None = option("Calibrate at another height.")
    calibration_width: int | None = option("Calibrate at another width.")
    calibration_steps: int | None = option("Calibrate with another number of steps.")
    calibration_budget: float = option("GiB of disk for the calls that calibration keeps.", 4.0, least=0)
    components: Names | None = option("What to build beside the denoiser: all, or names.")
    component_precision: Pairs | None = option("Such as vae_decoder=fp32.")
    dtype: str | None = option("The reference denoiser's type: auto, fp16, bf16 or fp32.")
    batch_range: Range | None = option("Serve these batch sizes.")
    height_range: Range | None = option("Serve these heights.")
    width_range: Range | None = option("Serve these widths.")
    context_parallel: int | None = option(
        "Split each sample's tokens over N GPUs.", least=1, most=64, metavar="N"
    )
    cfg_parallel: bool | None = option(
        "Also serve one branch of a batched guidance, for --cfg-parallel runs."
    )
    pipeline_config: Location | None = option("For a single file: a pipeline that describes it.")
    lora: Loras | None = option("Fuse this adapter first: a file, a folder or a Hub id.")
    swap_lora: bool | None = option("Make engines that take any LoRA later, with no rebuild.")
    controlnet: Locations | None = option("A ControlNet's folder or Hub id.")
    ip_adapter: File | None = option("An IP-Adapter's .safetensors file.")
    image_encoder: File | None = option("Its CLIP. Default: the model's own, else image_encoder beside it.")
    modelopt_checkpoint: File | None = option("A quantized denoiser from mto.save. Nothing is calibrated.")
    trust_remote_code: bool = option("Run the Python code that the model brings.", False, runs_code=True)
    allow_pickle: bool = option("Load pickled weights, which can run code.", False, runs_code=True)
    offload: bool = option("Keep each component on the GPU only while it runs.", False)


class CompileConfig(CompilerOptions, BundleOptions):
    command = "compile"
    variant: Names = option("Only these, beside the reference.", ())


class CompareConfig(ScoringOptions, GateOptions, SampleOptions):
    command = "compare"
    out: File | None = option("The run's folder. Default: runs/<bundle>.")
    samples: int | None = option(
        "How many to compare. Default: one for each given prompt, or 16.", least=1, most=MAX_SAMPLES
    )
    reference: Annotated[str, Text.VARIANT] | None = option("What to compare against.")
    candidate: Annotated[Names, Text.VARIANT] | None = option("What to judge. Default: all.")
    noise_floor: bool = option("Also score the reference against PyTorch.", False)
    layers: bool = option("Also rank the layers by their error, and trace the drift per step.", False)
    layers_budget: float | None = option("GiB of memory for the tensors that --layers probes. Default: 2.")
    warmup_runs: int = option("Runs before timing, on a GPU.", 2, least=0)
    measure_runs: int = option("Timed runs, on a GPU.", 10, least=1)
    workers: int | None = option(
        "Make samples in this many processes on Ray, a GPU each.", least=1, most=1024
    )
    ray_address: str | None = option(
        "Use this Ray cluster, and by default all its GPUs.", metavar="HOST:PORT"
    )

    def bundles(self) -> list[File]:
        folders = (side.rpartition(":")[0] for side in (self.reference or "", *(self.candidate or ())))
        return [self.bundle, *filter(None, folders)]


class TuneConfig(RunOptions):
    command = "tune"
    variant: str = option("The variant to start from. It stays as it is.", ...)
    min_psnr: float | None = option("The mean PSNR to reach.", metavar="DB")
    min_quantized: float | None = option(
        "The share of multiply-adds to keep quantized: 0.9.", metavar="SHARE"
    )
    computed_steps: int | None = option(
        "Skip steps: call the denoiser at only this many.", least=1, metavar="N"
    )
    skip_steps: bool = option("Compute the fewest steps that reach --min-psnr.", False)
    name: str | None = option(
        "The new variant. Default: int8-30db, int8-90pct, int8-10calls or int8-skip-30db."
    )
    out: File | None = option("The folder for the recipe and report. Default: runs/<bundle>-<name>.")
    prompts: File | None = option("A prompt file. Default: the built-in tuning set.")
    rank_samples: int = option("Samples to rank each layer on.", 2, least=1, most=10_000)
    fit_samples: int = option("Samples to fit skipped steps on.", 8, least=1, most=10_000)
    search_samples: int = option("Samples to score each trial on.", 8, least=1, most=10_000)
    confirm_samples: int = option("Unseen samples to confirm the result on.", 16, least=1, most=10_000)
    groups: int = option("With more layers than this, neighbours are ranked together.", 100, least=2)


class LoadConfig(LoopOptions):
    """Of `trtcmp.load`, which is no command. `generate` and `serve` open a variant as it does."""

    command = "load"
    variant: str | None = option(_ONE_VARIANT)


class GenerateConfig(SampleOptions, LoadConfig):
    command = "generate"
    out: File = option("The folder for the images or videos.", ...)
    force: bool = option("Overwrite earlier outputs in --out.", False)


class ServeConfig(RankOptions, LoadConfig):
    command = "serve"
    sampling_options = tuple(option for option in SAMPLING if option.name != "batch_size")
    host: str = option("The address to listen on.", "127.0.0.1")
    port: int = option("0 takes any free one.", 8000, least=0, most=65535)
    api_key: str | None = option(
        "The bearer token that /v1 asks for.", metavar="KEY", variable=API_KEY_VARIABLE
    )
    lora_dir: File | None = option("The adapters that requests may name.", metavar="DIR")
    max_queue: int = option("Requests in hand at once. Any more get 429.", 64, least=1, most=10_000)


class PackConfig(SourceOptions):
    command = "pack"
    out: File = option("A new or empty folder for the copy.", ...)
    variant: Names = option("Only these variants.", ())
    target: str | None = option(_ONLY_TARGET)
    slim: bool = option("Leave out the ONNX graphs: plans only.", False)
    self_contained: bool = option("Include the rest of the pipeline, to need neither Hub nor source.", True)
    with_build_inputs: bool = option("Include the build's prompts, pictures and paths.", False)


class VerifyConfig(Config):
    command = "verify"
    deployed: File = option("A bundle, a plan, or a Triton repository.", ..., positional=True)
    report: Files = option("A run of `trtcmp compare`.", (), metavar="RUN")
    variant: str | None = option("The variant to check. Default: every quantized one.")
    graphs: bool = option("Check the ONNX graphs, not the plans, against a run on a CPU.", False)


class ExportTritonConfig(BundleOptions):
    command = "export-triton"
    out: File = option("The model repository. It may hold other models.", ...)
    variant: str | None = option(_ONE_VARIANT)
    target: str | None = option(_ONLY_TARGET)
    name: str | None = option("Models are named NAME_<component>. Default: the variant.")


class ScoreConfig(ScoringOptions, QualityGateOptions):
    command = "score"
    reference: File = option("The reference: an image, video or folder.", ..., metavar="A", positional=True)
    candidate: File = option("What is judged against it.", ..., metavar="B", positional=True)
    as_json: bool = option("Print JSON, with every sample.", False)
    frames: bool = option("Read each folder of images as one video, not as samples.", False)


class WeightsConfig(HubOptions):
    command = "weights"
    model: Annotated[str, Text.SOURCE] = option(
        "A Hub id, a pipeline, a safetensors file, or shards: index or folder.", ..., positional=True
    )
    precision: Names | None = option("Any of int8, fp8, int4, nvfp4, mxfp8. Default: all.", metavar="A,B")
    include: Names = option("Measure only these layers; * is a wildcard.", (), metavar="A,B")
    exclude: Names = option("Leave these layers out.", (), metavar="A,B")
    histogram: bool = option("Also count the errors by size.", False)
    top: int | None = option(f"Worst layers shown for each format. Default: {WORST_LAYERS_SHOWN}.", least=0)
    threads: int | None = option("Each holds a few MiB. Default: the cores, up to 4.", least=1, most=64)
    as_json: bool = option("Print JSON, with every layer.", False)


class InspectConfig(BundleOptions):
    command = "inspect"
    variant: Names = option("The variants to show. Default: all.", (), metavar="A,B")
    gpu: str | None = option("Estimate a call's time on this card, such as L40S or H100.", metavar="NAME")
    as_json: bool = option("Print JSON, with every layer and kernel.", False)


class DoctorConfig(Config):
    command = "doctor"
    as_json: bool = option("Print JSON.", False)


PROJECT_CONFIGS = (BuildConfig, CompareConfig)  # the commands that take a project file
CONFIGS: dict[str, type[Config]] = {
    config.command: config
    for config in (
        BuildConfig,
        CompileConfig,
        CompareConfig,
        TuneConfig,
        GenerateConfig,
        ServeConfig,
        PackConfig,
        VerifyConfig,
        ExportTritonConfig,
        ScoreConfig,
        WeightsConfig,
        InspectConfig,
        DoctorConfig,
    )
}
