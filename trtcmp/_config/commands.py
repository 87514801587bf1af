"""Every command's config. Flags, project files, Python signatures and the manual all come from here."""

from typing import Annotated, ClassVar

from trtcmp._config.base import SAMPLING, Config
from trtcmp._config.options import (
    File,
    FilePairs,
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
from trtcmp._config.sampling import MAX_SIDE

MAX_SAMPLES = 1_000_000
WORST_LAYERS_SHOWN = 5
RESET_ALL = "all"
# The option that sets each size's shape range.
RANGE_OPTIONS = {
    "batch_size": "batch_range",
    "height": "height_range",
    "width": "width_range",
    "num_frames": "frames_range",
}
RUNTIME_VARIABLE, API_KEY_VARIABLE = "TRTCMP_RUNTIME", "TRTCMP_API_KEY"
PROJECT_FILE = Option("config", Text.PATH, "A TOML file of options. Flags override it.", metavar="FILE")

_PROMPT_FILE = "A file of prompts: text, CSV or JSON. Default: the built-in set."
_ONE_VARIANT = (
    "The variant to use. Default: the one that tune found, else fp8, else the only quantized one, "
    "but never one that failed."
)
_ONLY_TARGET = "Take only the plans that run on this GPU, such as sm89 or l40s."


# The options that several commands share.


class BundleOptions(Config):
    bundle: File = option("A folder that `trtcmp build` or `trtcmp pack` made.", ..., positional=True)


class SourceOptions(BundleOptions):
    """The options of the commands that load a bundle's source model."""

    model: ModelOrLocation = option("Where the source model is, if it has moved.")
    trust_remote_code: bool | None = option(
        "Run the Python code that the model brings. Default: only if you allowed it at build.", runs_code=True
    )
    allow_pickle: bool | None = option(
        "Load pickled weights, which can run code. Default: only if you allowed them at build.",
        runs_code=True,
    )


class RunOptions(SourceOptions):
    """The options of the commands that run engines."""

    sampling_options: ClassVar[tuple[Option, ...]] = SAMPLING
    runtime: str = option(
        "What runs the engines: tensorrt (plans, on a GPU), onnxruntime (graphs, on the CPU) or auto.",
        "auto",
        variable=RUNTIME_VARIABLE,
    )
    offload: bool = option("Save GPU memory by moving the encoders and the decoder off it when idle.", False)

    def bundles(self) -> list[File]:
        """Return every bundle that the command names."""
        return [self.bundle]


class LoopOptions(RunOptions):
    loop: str = option(
        "How steps run: pipeline (a CUDA graph for each call), fused (one for all steps) or auto (pipeline).",
        "auto",
    )


class RankOptions(LoopOptions):
    cfg_parallel: bool = option("Under torchrun, run the two branches of guidance on separate GPUs.", False)


class SampleOptions(RankOptions):
    """The options of the commands that make a set of samples."""

    prompt: Texts | None = option("A prompt to use in place of the built-in set.")
    prompts: File | None = option(_PROMPT_FILE)
    samples: int | None = option(
        "How many samples to make. Default: one for each given prompt, or one batch.",
        least=1,
        most=MAX_SAMPLES,
    )
    seed: int = option("The first sample's seed. Sample i uses this seed plus i.", 0)
    lora: Loras | None = option("Apply this LoRA at run time. The bundle must be built with --swap-lora.")


class HubOptions(Config):
    revision: str | None = option("The model's branch, tag or commit on the Hub.")
    weight_variant: str | None = option("Which stored weights to load, such as fp16.", metavar="TAG")


class CompilerOptions(Config):
    target: str | None = option("The GPU to compile for, such as sm89. Default: the one present, else sm89.")
    compiler: str = option(
        "The compiler: tensorrt (classic, only for the GPU present), tensorrt-rtx or auto.", "auto"
    )
    optimization_level: int = option("How hard the compiler searches for fast kernels.", 3, least=0, most=5)
    timing_cache: File | None = option("Classic TensorRT's timing cache. Default: one in trtcmp's cache.")
    weight_streaming: bool = option(
        "Let an engine stream weights from host memory if they do not fit on the GPU.", False
    )
    version_compatible: bool = option(
        "Make plans that later releases of classic TensorRT can run too.", False
    )
    hardware_compatible: str | None = option(
        "Make plans that other GPUs can run too: same (those of this compute capability) or ampere-plus."
    )
    force: bool = option("Redo every stage, and reuse no earlier result.", False)


class QualityGateOptions(Config):
    gate: str = option(
        "The set of limits to pass: auto, recommended, good, strict or none.", "auto", metavar="NAME"
    )
    min_psnr: float | None = option("Fail if the mean PSNR is below this.", least=0, metavar="DB")
    max_mae: float | None = option(
        "Fail if the mean absolute error, in levels of 255, is above this.", least=0
    )
    min_cosine: float | None = option("Fail if the mean cosine similarity is below this.", least=-1, most=1)
    max_relative_l2: float | None = option("Fail if the mean relative L2 error is above this.", least=0)
    min_worst_psnr: float | None = option("Fail if any sample's PSNR is below this.", least=0, metavar="DB")
    min_ssim: float | None = option("Fail if the mean SSIM is below this.", least=-1, most=1)
    max_lpips: float | None = option("Fail if the mean LPIPS is above this. Needs the lpips extra.", least=0)
    max_dinov2: float | None = option("Fail if the mean DINOv2 distance is above this.", least=0, most=2)


class CostGateOptions(QualityGateOptions):
    max_latency_ratio: float | None = option(
        "Fail if latency is more than this times the reference's.", above=0
    )
    max_memory_ratio: float | None = option(
        "Fail if engine memory is more than this times the reference's.", above=0
    )


class GateOptions(CostGateOptions):
    require: Names | None = option(
        "What must be measured: any of plan, latency, memory and baseline. The first three need a GPU.",
        variable="TRTCMP_REQUIRE",
    )
    baseline: File | None = option(
        "Fail if PSNR, speed or memory is worse than in this earlier run.", metavar="RUN"
    )
    tolerance: float | None = option(
        "The loss of PSNR that --baseline allows. Default: 0.5.", least=0, metavar="DB"
    )


class CoverageOptions(Config):
    """The sizes and adapters that will be served, and so must be judged."""

    sizes: Names | None = option(
        "Judge at each of these sizes, such as 1024x1024,832x1216. Default: the bundle's own size.",
        metavar="WxH,WxH",
    )
    lora_dir: File | None = option(
        "Also judge with each LoRA in this folder, at each size. The bundle must be built with --swap-lora.",
        metavar="DIR",
    )


class ScoringOptions(Config):
    views: int = option("How many camera views each video holds, one after another.", 1, least=1, metavar="N")
    perceptual: Names | None = option(
        "Also compute these perceptual distances: dinov2, lpips or both.", metavar="A,B"
    )


# The commands.


class BuildConfig(CompilerOptions, HubOptions):
    command = "build"
    sampling_options = SAMPLING
    model: ModelOrLocation = option(
        "A Hub id, a diffusers pipeline's folder, or a .safetensors file.", ..., positional=True
    )
    out: File | None = option("The folder to write the bundle in. Default: engines/<model>.")
    precision: Names | None = option(
        "The formats to quantize to: fp8, int8, nvfp4 or none. Default: fp8,int8, as the target allows."
    )
    recipe: RecipeOrName | None = option(
        "Which layers to quantize, and how: a name (default, stock, mse, ...), a JSON file, or JSON."
    )
    ignored_layers: Names | None = option(
        "Modules to keep in 16 bits, as names or globs with commas between."
    )
    name: str | None = option("The variant's name. Default: its precision.")
    parent: str | None = option(
        "Derive the new variant from this one, and again whenever this one is rebuilt."
    )
    reset: Names = option(
        f"Clear this option, or {RESET_ALL}. Any other that is not given keeps the bundle's value.",
        (),
        metavar="OPTION",
    )
    calibration_prompts: File | None = option(_PROMPT_FILE)
    calibration_size: int | None = option("How many samples to calibrate on.", least=1, most=MAX_SAMPLES)
    calibration_seed: int | None = option("The first calibration sample's seed. Default: 1000000000.")
    calibration_height: int | None = option(
        "Calibrate at this height in place of --height.", least=1, most=MAX_SIDE
    )
    calibration_width: int | None = option(
        "Calibrate at this width in place of --width.", least=1, most=MAX_SIDE
    )
    calibration_steps: int | None = option(
        "Calibrate with this many steps in place of --num-inference-steps.", least=1
    )
    calibration_budget: float = option(
        "GiB of disk for the denoiser inputs that calibration records.", 4.0, least=0
    )
    components: Names | None = option(
        "Components to build beside the denoiser: all, or names such as vae_decoder."
    )
    component_precision: Pairs | None = option("One component's precision, such as vae_decoder=fp32.")
    dtype: str | None = option("The data type of the unquantized denoiser: auto, fp16, bf16 or fp32.")
    batch_range: Range | None = option("The batch sizes that the engines must accept, such as 1:4.")
    height_range: Range | None = option("The heights that the engines must accept, such as 512:1024.")
    width_range: Range | None = option("The widths that the engines must accept, such as 512:1024.")
    frames_range: Range | None = option("The video lengths that the engines must accept, such as 17:81.")
    context_parallel: int | None = option(
        "Split each sample's tokens over N GPUs.", least=1, most=64, metavar="N"
    )
    tensor_parallel: int | None = option(
        "Split the denoiser's weights over N GPUs.", least=1, most=64, metavar="N"
    )
    cfg_parallel: bool | None = option(
        "Let the engines take one guidance branch at a time too, as runs with --cfg-parallel need."
    )
    pipeline_config: Location | None = option(
        "For a single-file checkpoint, the pipeline whose configs describe it."
    )
    lora: Loras | None = option("Fuse this LoRA into the weights first: a file, a folder or a Hub id.")
    swap_lora: bool | None = option("Make engines that take any LoRA later, with no rebuild.")
    controlnet: Locations | None = option("A ControlNet's folder or Hub id.")
    ip_adapter: File | None = option("An IP-Adapter's .safetensors file.")
    image_encoder: File | None = option(
        "The IP-Adapter's CLIP encoder. Default: the model's own, else image_encoder beside the adapter."
    )
    modelopt_checkpoint: File | None = option(
        "A denoiser that ModelOpt quantized and saved with mto.save. Nothing is calibrated."
    )
    onnx: FilePairs | None = option("Make the variant --name of this graph, which another tool exported.")
    plan: FilePairs | None = option("Make the variant --name of this finished plan. It needs the plan's GPU.")
    io: Pairs | None = option(
        "Which of the pipeline's tensors one of that file's is, such as x=sample or sigma=timestep*1000.",
        metavar="THEIRS=OURS",
    )
    trust_remote_code: bool = option("Run the Python code that the model brings.", False, runs_code=True)
    allow_pickle: bool = option("Load pickled weights, which can run code.", False, runs_code=True)
    offload: bool = option("Keep each component on the GPU only while it runs.", False)


class CompileConfig(CompilerOptions, BundleOptions):
    command = "compile"
    variant: Names = option("Compile only these variants, and the reference.", ())


class CompareConfig(ScoringOptions, GateOptions, CoverageOptions, SampleOptions):
    command = "compare"
    out: File | None = option("The run's folder. Default: runs/<bundle>.")
    samples: int | None = option(
        "How many samples to compare. Default: one for each given prompt, or 16.", least=1, most=MAX_SAMPLES
    )
    reference: Annotated[str, Text.VARIANT] | None = option(
        "The variant to compare against. Default: the unquantized one."
    )
    candidate: Annotated[Names, Text.VARIANT] | None = option("The variants to judge. Default: all.")
    noise_floor: bool = option(
        "Also score the reference against eager PyTorch, to show what differs unquantized.", False
    )
    layers: bool = option(
        "Also list the layers by their error, and trace how the error grows at each step.", False
    )
    layers_sample: int | None = option(
        "The sample that --layers diagnoses, counted from 0. Default: the worst one.", least=0
    )
    layers_budget: float | None = option(
        "GiB of memory for the tensors that --layers probes. Default: 2.", above=0
    )
    warmup_runs: int = option("How many untimed runs come before timing, on a GPU.", 2, least=0)
    measure_runs: int = option("How many runs are timed, on a GPU.", 10, least=1)
    workers: int | None = option(
        "Make the samples in this many Ray processes, each with its own GPU.", least=1, most=1024
    )
    ray_address: str | None = option(
        "Use this Ray cluster, and by default all its GPUs.", metavar="HOST:PORT"
    )

    def bundles(self) -> list[File]:
        folders = (name.rpartition(":")[0] for name in (self.reference or "", *(self.candidate or ())))
        return [self.bundle, *filter(None, folders)]


class TuneConfig(ScoringOptions, CostGateOptions, CoverageOptions, RunOptions):
    command = "tune"
    variant: str | None = option(
        "Tune only this variant: its layers, or with --skip-steps or --computed-steps its steps. "
        "Default: search precisions, layers and steps together."
    )
    gate: str | None = option(  # type: ignore[assignment]
        "The set of limits to pass: auto, recommended, good, strict or none. "
        "Default: auto, or none with --variant.",
        metavar="NAME",
    )
    min_psnr: float | None = option("The mean PSNR that the new variant must reach.", above=0, metavar="DB")
    precision: Names | None = option(
        "Search only these of fp8, int8 and nvfp4, or none. Default: all that the target has.", metavar="A,B"
    )
    gpu: str | None = option(
        "Without a GPU, estimate time on this one, such as L40S. Default: a card of the bundle's target.",
        metavar="NAME",
    )
    point: str | None = option(
        "Add this point of an earlier search, as its page gives it, in place of searching.",
        metavar="BASE:KEPT:STEPS",
    )
    min_quantized: float | None = option(
        "The share of multiply-adds that must stay quantized, such as 0.9.", above=0, most=1, metavar="SHARE"
    )
    computed_steps: int | None = option(
        "Call the denoiser at only this many steps, and predict the others.", least=1, metavar="N"
    )
    skip_steps: bool = option("With --variant, skip as many steps as the target allows.", False)
    name: str | None = option(
        "The new variant's name. Default: best, or with --variant one like int8-30db or int8-10calls."
    )
    out: File | None = option(
        "The folder for the report and the confirming run. Default: runs/<bundle>-<name>."
    )
    prompts: File | None = option("A file of prompts: text, CSV or JSON. Default: the built-in tuning set.")
    rank_samples: int = option("How many samples measure each layer's error.", 2, least=1, most=10_000)
    fit_samples: int = option("How many samples the skip schedule is fitted on.", 8, least=1, most=10_000)
    search_samples: int = option(
        "How many samples each trial of the search is scored on.", 8, least=1, most=10_000
    )
    confirm_samples: int = option("How many unseen samples confirm the result.", 16, least=1, most=10_000)
    groups: int = option(
        "With more layers than this, similar layers of neighbouring blocks are measured as a group.",
        100,
        least=2,
    )


class LoadConfig(LoopOptions):
    """The options of `trtcmp.load`, which has no command. `generate` and `serve` extend them."""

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
    port: int = option("The port to listen on. 0 takes any free one.", 8000, least=0, most=65535)
    api_key: str | None = option(
        "The bearer token that requests to /v1 must carry.", metavar="KEY", variable=API_KEY_VARIABLE
    )
    report: Files = option(
        "Start only if the variant's files passed a gate in this run of `trtcmp compare`.", (), metavar="RUN"
    )
    served_model_name: str | None = option(
        "The model's name for clients. Default: the variant's.", metavar="NAME"
    )
    lora_dir: File | None = option("A folder of LoRAs that requests may name.", metavar="DIR")
    max_queue: int = option(
        "How many requests may be running or waiting. Any more get HTTP 429.", 64, least=1, most=10_000
    )
    video_expiry: float = option(
        "How long a finished video is kept.", 3600.0, above=0, most=30 * 86_400, metavar="SECONDS"
    )
    video_storage: float = option(
        "GiB of disk for finished videos. The oldest make room for new ones.", 4.0, above=0
    )


class PackConfig(SourceOptions):
    command = "pack"
    out: File = option("A new or empty folder for the copy.", ...)
    variant: Names = option(
        "Pack only these variants. Default: the one that `tune` found, or else all that have not failed.", ()
    )
    target: str | None = option(_ONLY_TARGET)
    slim: bool = option("Leave out the ONNX graphs, and ship only the plans.", False)
    self_contained: bool = option(
        "Include the rest of the pipeline, so that the copy needs no source model.", True
    )
    with_build_inputs: bool = option("Include the build's prompts, input images and paths.", False)


class VerifyConfig(Config):
    command = "verify"
    deployed: File = option("A bundle, a plan, or a Triton repository.", ..., positional=True)
    report: Files = option("A run of `trtcmp compare` that the files must have passed.", (), metavar="RUN")
    variant: str | None = option("The variant to check. Default: every quantized one.")
    graphs: bool = option(
        "Check the ONNX graphs in place of the plans, for a run that was made on a CPU.", False
    )


class ExportTritonConfig(BundleOptions):
    command = "export-triton"
    out: File = option("The model repository. It may hold other models.", ...)
    variant: str | None = option(_ONE_VARIANT)
    target: str | None = option(_ONLY_TARGET)
    name: str | None = option("Models are named NAME_<component>. Default: the variant.")


class ScoreConfig(ScoringOptions, QualityGateOptions):
    command = "score"
    reference: File = option("The reference: an image, video or folder.", ..., metavar="A", positional=True)
    candidate: File = option(
        "The image, video or folder to judge against it.", ..., metavar="B", positional=True
    )
    as_json: bool = option("Print JSON, with every sample.", False)
    frames: bool = option("Read each folder of images as one video, not as samples.", False)


class WeightsConfig(HubOptions):
    command = "weights"
    model: Annotated[str, Text.SOURCE] = option(
        "A Hub id, a pipeline's folder, a .safetensors file, or the index or folder of its shards.",
        ...,
        positional=True,
    )
    precision: Names | None = option(
        "The formats to measure: any of int8, fp8, int4, nvfp4, mxfp8. Default: all.", metavar="A,B"
    )
    include: Names = option("Measure only these layers; * is a wildcard.", (), metavar="A,B")
    exclude: Names = option("Leave these layers out.", (), metavar="A,B")
    histogram: bool = option("Also show a histogram of the errors.", False)
    top: int | None = option(
        f"How many of the worst layers to show for each format. Default: {WORST_LAYERS_SHOWN}.", least=0
    )
    threads: int | None = option(
        "How many threads to use. Each holds a few MiB. Default: one for each core, up to 4.",
        least=1,
        most=64,
    )
    as_json: bool = option("Print JSON, with every layer.", False)


class InspectConfig(BundleOptions):
    command = "inspect"

    bundle: File = option("A bundle, or an ONNX file of any tool's.", ..., positional=True)
    variant: Names = option(
        "The variants to show. Default: all. Name one to list its layers.", (), metavar="A,B"
    )
    gpu: str | None = option(
        "Estimate an engine call's time on this GPU, such as L40S or H100.", metavar="NAME"
    )
    as_json: bool = option("Print JSON, with every layer and kernel.", False)


class DoctorConfig(Config):
    command = "doctor"
    as_json: bool = option("Print JSON.", False)


PROJECT_CONFIGS = (BuildConfig, CompareConfig, TuneConfig)  # the commands that take a project file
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
