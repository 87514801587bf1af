"""Every command's options. Flags, project files, variables and printed commands all come from here."""

from trtcmp._inputs.options import Argument, Default, Option, Text

AUTO = Default("auto")
MAX_SAMPLES = 1_000_000
WORST_LAYERS_SHOWN = 5
PROJECT_COMMANDS = ("build", "compare")  # which also take CONFIG
CONFIG = Option("config", Text.PATH, "A project file, in TOML. Flags override it.", metavar="FILE")

SAMPLING = (
    Option("height", int, "In pixels."),
    Option("width", int, "In pixels."),
    Option("num_frames", int, "For video."),
    Option("fps", int, "For video."),
    Option("num_inference_steps", int, "Denoising steps."),
    Option("guidance_scale", float, "Goes to whichever argument guides this model."),
    Option("negative_prompt", str, "For the prompts that have none of their own."),
    Option("scheduler", str, "ddim, ddpm, euler, euler-a, dpm++, unipc, pndm, lcm, flow-euler, or a class."),
    Option("batch_size", int, "Samples for each call of the pipeline."),
    Option("image", Text.PATH, "For image-to-image and inpainting."),
    Option("mask_image", Text.PATH, "For inpainting. White or transparent is repainted."),
    Option("control_image", Text.PATH, "For a ControlNet: one for each, in their order.", many=True),
    Option("ip_adapter_image", Text.PATH, "For an IP-Adapter."),
    Option("ip_adapter_scale", float, "How strongly that picture counts."),
    Option("latents", Text.PATH, "Starting latents, a row for each sample: .npy or .safetensors."),
    Option("vae_tiling", bool, "Encode and decode in overlapping tiles, to save memory."),
    Option("vae_slicing", bool, "Encode and decode a batch one sample at a time, to save memory."),
    Option("pipeline_args", Text.JSON_PAIR, "For the pipeline's call.", many=True),
    Option("scheduler_args", Text.JSON_PAIR, "For the scheduler's config.", many=True),
)
_BUNDLE = Argument("bundle", Text.PATH, "A folder that `trtcmp build` or `trtcmp pack` made.")
_MODEL = Option("model", Text.SOURCE, "Where the source model is, if it has moved.")
_ONE_VARIANT = Option("variant", str, "Which variant. Default: fp8, or else the only quantized one.")
_ONLY_TARGET = Option("target", str, "Only the plans that run on this GPU, such as sm89 or l40s.")
RUNTIME = Option("runtime", str, "auto, tensorrt or onnxruntime.", "auto", variable="TRTCMP_RUNTIME")
API_KEY = Option(
    "api_key", str, "The bearer token that /v1 asks for.", metavar="KEY", variable="TRTCMP_API_KEY"
)
_CODE = (
    Option(
        "trust_remote_code",
        bool,
        "Run the model's own code. Default: only if you allowed it at build.",
        runs_code=True,
    ),
    Option(
        "allow_pickle",
        bool,
        "Load pickled weights. Default: only if you allowed them at build.",
        runs_code=True,
    ),
)
_RUNNING = (
    _MODEL,
    *_CODE,
    RUNTIME,
    Option("offload", bool, "Keep encoders and decoder off the GPU when idle.", False),
)
_LOOP = Option(
    "loop",
    str,
    "pipeline (a CUDA graph for each call, which auto takes) or fused (one for all steps).",
    "auto",
)
_CFG_PARALLEL = Option("cfg_parallel", bool, "Under torchrun, give each guidance branch its own GPU.", False)
_GENERATING = (
    Option("prompt", str, "A prompt.", many=True),
    Option("prompts", Text.PATH, "A prompt file. Default: the built-in set."),
    Option("seed", int, "Sample i uses this seed plus i.", 0),
    Option("lora", Text.LORA, "Swap this adapter in. The bundle needs --swap-lora.", many=True),
    *_RUNNING,
    _LOOP,
    _CFG_PARALLEL,
)
_HUB_FILES = (
    Option("revision", str, "A branch, tag or commit on the Hub."),
    Option("weight_variant", str, "Which stored weights to load, such as fp16.", metavar="TAG"),
)
_COMPILING = (
    Option("target", str, "The GPU to compile for, such as sm89. Default: the one present, else sm89."),
    Option("compiler", str, "auto, tensorrt or tensorrt-rtx.", "auto"),
    Option("optimization_level", int, "The compiler's effort, 0 to 5.", 3),
    Option("timing_cache", Text.PATH, "Classic TensorRT's timing cache. Default: one in trtcmp's cache."),
    Option("weight_streaming", bool, "Let an engine leave on the host what does not fit.", False),
    Option("version_compatible", bool, "Plans that later releases of classic TensorRT can run too.", False),
    Option("hardware_compatible", str, "Plans for other GPUs too: same (compute capability) or ampere-plus."),
    Option("force", bool, "Redo every stage.", False),
)
_QUALITY_GATES = (
    Option("gate", str, "auto, recommended, good, strict or none.", "auto", metavar="NAME"),
    Option("min_psnr", float, "Lowest mean PSNR.", metavar="DB"),
    Option("max_mae", float, "Highest mean absolute error, in levels of 255."),
    Option("min_cosine", float, "Lowest mean cosine similarity."),
    Option("max_relative_l2", float, "Highest mean relative L2."),
    Option("min_worst_psnr", float, "Lowest PSNR of any one sample.", metavar="DB"),
    Option("min_ssim", float, "Lowest mean SSIM."),
    Option("max_lpips", float, "Highest mean LPIPS. Needs the lpips extra."),
    Option("max_dinov2", float, "Highest mean DINOv2 distance."),
)
GATING = (
    *_QUALITY_GATES,
    Option("max_latency_ratio", float, "Highest latency over the reference's."),
    Option("max_memory_ratio", float, "Highest engine memory over the reference's."),
    Option(
        "require",
        str,
        "Must be measured: plan,latency,memory,baseline.",
        many=True,
        variable="TRTCMP_REQUIRE",
    ),
    Option("baseline", Text.PATH, "Fail on a loss of PSNR, speed or memory against this run.", metavar="RUN"),
    Option("tolerance", float, "The loss of PSNR that --baseline allows. Default: 0.5.", metavar="DB"),
)
_SCORING = (
    Option("views", int, "Camera views joined along time in each video.", 1, least=1, metavar="N"),
    Option("perceptual", str, "Also compute dinov2, lpips or both.", many=True, metavar="A,B"),
)

OPTIONS: dict[str, tuple[Option, ...]] = {}
OPTIONS["build"] = (
    Argument("model", Text.SOURCE, "A Hub id, a diffusers pipeline's folder, or a .safetensors file."),
    Option("out", Text.PATH, "The bundle. Default: engines/<model>."),
    Option("precision", str, "fp8, int8, nvfp4 or none. Default: fp8,int8, as the target allows.", many=True),
    Option("recipe", Text.RECIPE, "A name (default, stock, mse, ...), a JSON file, or JSON."),
    Option("ignored_layers", str, "Modules to keep in 16 bits: A,B or globs.", many=True),
    Option("name", str, "The variant's name. Default: its precision."),
    Option("calibration_prompts", Text.PATH, "A prompt file. Default: the built-in set."),
    Option("calibration_size", int, "Samples to calibrate on.", least=1, most=MAX_SAMPLES),
    Option("calibration_seed", int, "The first one's seed. Default: 1000000000."),
    Option("calibration_height", int, "Calibrate at another height."),
    Option("calibration_width", int, "Calibrate at another width."),
    Option("calibration_steps", int, "Calibrate with another number of steps."),
    Option("calibration_budget", float, "GiB of disk for the calls that calibration keeps.", 4.0, least=0),
    Option("components", str, "What to build beside the denoiser: all, or names.", many=True),
    Option("component_precision", Text.PAIR, "Such as vae_decoder=fp32.", many=True),
    Option("dtype", str, "The reference denoiser's type: auto, fp16, bf16 or fp32."),
    Option("batch_range", Text.RANGE, "Serve these batch sizes."),
    Option("height_range", Text.RANGE, "Serve these heights."),
    Option("width_range", Text.RANGE, "Serve these widths."),
    Option("context_parallel", int, "Split each sample's tokens over N GPUs.", least=1, most=64, metavar="N"),
    Option("cfg_parallel", bool, "Also serve one branch of a batched guidance, for --cfg-parallel runs."),
    *_HUB_FILES,
    Option("pipeline_config", Text.SOURCE, "For a single file: a pipeline that describes it."),
    Option("lora", Text.LORA, "Fuse this adapter first: a file, a folder or a Hub id.", many=True),
    Option("swap_lora", bool, "Make engines that take any LoRA later, with no rebuild."),
    Option("controlnet", Text.SOURCE, "A ControlNet's folder or Hub id.", many=True),
    Option("ip_adapter", Text.PATH, "An IP-Adapter's .safetensors file."),
    Option("image_encoder", Text.PATH, "Its CLIP. Default: the model's own, else image_encoder beside it."),
    Option("modelopt_checkpoint", Text.PATH, "A quantized denoiser from mto.save. Nothing is calibrated."),
    Option("trust_remote_code", bool, "Run the Python code that the model brings.", False, runs_code=True),
    Option("allow_pickle", bool, "Load pickled weights, which can run code.", False, runs_code=True),
    Option("offload", bool, "Keep each component on the GPU only while it runs.", False),
    *_COMPILING,
    *SAMPLING,
)
OPTIONS["compile"] = (
    _BUNDLE,
    Option("variant", str, "Only these, beside the reference.", many=True),
    *_COMPILING,
)
OPTIONS["compare"] = (
    _BUNDLE,
    Option("out", Text.PATH, "The run's folder. Default: runs/<bundle>."),
    *_GENERATING,
    Option("samples", int, "How many to compare. Default: one for each given prompt, or 16."),
    Option("reference", Text.VARIANT, "What to compare against."),
    Option("candidate", Text.VARIANT, "What to judge. Default: all.", many=True),
    *GATING,
    *_SCORING,
    Option("noise_floor", bool, "Also score the reference against PyTorch.", False),
    Option("layers", bool, "Also rank the layers by their error, and trace the drift per step.", False),
    Option("layers_budget", float, "GiB of memory for the tensors that --layers probes. Default: 2."),
    Option("warmup_runs", int, "Runs before timing, on a GPU.", 2, least=0),
    Option("measure_runs", int, "Timed runs, on a GPU.", 10, least=1),
    Option("workers", int, "Make samples in this many processes on Ray, a GPU each.", least=1, most=1024),
    Option("ray_address", str, "Use this Ray cluster, and by default all its GPUs.", metavar="HOST:PORT"),
    *SAMPLING,
)
OPTIONS["tune"] = (
    _BUNDLE,
    Option("variant", str, "The variant to start from. It stays as it is.", ...),
    Option("min_psnr", float, "The mean PSNR to reach.", metavar="DB"),
    Option("min_quantized", float, "The share of multiply-adds to keep quantized: 0.9.", metavar="SHARE"),
    Option("computed_steps", int, "Skip steps: call the denoiser at only this many.", least=1, metavar="N"),
    Option("skip_steps", bool, "Compute the fewest steps that reach --min-psnr.", False),
    Option("name", str, "The new variant. Default: int8-30db, int8-90pct, int8-10calls or int8-skip-30db."),
    Option("out", Text.PATH, "The folder for the recipe and report. Default: runs/<bundle>-<name>."),
    Option("prompts", Text.PATH, "A prompt file. Default: the built-in tuning set."),
    Option("rank_samples", int, "Samples to rank each layer on.", 2, least=1, most=10_000),
    Option("fit_samples", int, "Samples to fit skipped steps on.", 8, least=1, most=10_000),
    Option("search_samples", int, "Samples to score each trial on.", 8, least=1, most=10_000),
    Option("confirm_samples", int, "Unseen samples to confirm the result on.", 16, least=1, most=10_000),
    Option("groups", int, "With more layers than this, neighbours are ranked together.", 100, least=2),
    *_RUNNING,
    *SAMPLING,
)
OPTIONS["generate"] = (
    _BUNDLE,
    Option("out", Text.PATH, "The folder for the images or videos.", ...),
    _ONE_VARIANT,
    *_GENERATING,
    Option("samples", int, "How many to make. Default: one for each given prompt, or one batch."),
    Option("force", bool, "Overwrite earlier outputs in --out.", False),
    *SAMPLING,
)
OPTIONS["serve"] = (
    _BUNDLE,
    _ONE_VARIANT,
    Option("host", str, "The address to listen on.", "127.0.0.1"),
    Option("port", int, "0 takes any free one.", 8000, least=0, most=65535),
    API_KEY,
    Option("lora_dir", Text.PATH, "The adapters that requests may name.", metavar="DIR"),
    Option("max_queue", int, "Requests in hand at once. Any more get 429.", 64, least=1, most=10_000),
    *_RUNNING,
    _LOOP,
    _CFG_PARALLEL,
    *(option for option in SAMPLING if option.name != "batch_size"),
)
OPTIONS["pack"] = (
    _BUNDLE,
    Option("out", Text.PATH, "A new or empty folder for the copy.", ...),
    Option("variant", str, "Only these variants.", many=True),
    _ONLY_TARGET,
    Option("slim", bool, "Leave out the ONNX graphs: plans only.", False),
    Option("self_contained", bool, "Include the rest of the pipeline, to need neither Hub nor source.", True),
    Option("with_build_inputs", bool, "Include the build's prompts, pictures and paths.", False),
    _MODEL,
    *_CODE,
)
OPTIONS["verify"] = (
    Argument("deployed", Text.PATH, "A bundle, a plan, or a Triton repository."),
    Option("report", Text.PATH, "A run of `trtcmp compare`.", many=True, metavar="RUN"),
    Option("variant", str, "The variant to check. Default: every quantized one."),
    Option("graphs", bool, "Check the ONNX graphs, not the plans, against a run on a CPU.", False),
)
OPTIONS["export-triton"] = (
    _BUNDLE,
    Option("out", Text.PATH, "The model repository. It may hold other models.", ...),
    _ONE_VARIANT,
    _ONLY_TARGET,
    Option("name", str, "Models are named NAME_<component>. Default: the variant."),
)
OPTIONS["score"] = (
    Argument("reference", Text.PATH, "The reference: an image, video or folder.", metavar="A"),
    Argument("candidate", Text.PATH, "What is judged against it.", metavar="B"),
    Option("json", bool, "Print JSON, with every sample.", False),
    Option("frames", bool, "Read each folder of images as one video, not as samples.", False),
    *_QUALITY_GATES,
    *_SCORING,
)
OPTIONS["weights"] = (
    Argument("model", Text.SOURCE, "A Hub id, a pipeline, a safetensors file, or shards: index or folder."),
    Option("precision", str, "Any of int8, fp8, int4, nvfp4, mxfp8. Default: all.", many=True, metavar="A,B"),
    Option("include", str, "Measure only these layers; * is a wildcard.", many=True, metavar="A,B"),
    Option("exclude", str, "Leave these layers out.", many=True, metavar="A,B"),
    Option("histogram", bool, "Also count the errors by size.", False),
    Option("top", int, f"Worst layers shown for each format. Default: {WORST_LAYERS_SHOWN}.", least=0),
    Option("threads", int, "Each holds a few MiB. Default: the cores, up to 4.", least=1, most=64),
    *_HUB_FILES,
    Option("json", bool, "Print JSON, with every layer.", False),
)
OPTIONS["inspect"] = (
    _BUNDLE,
    Option("variant", str, "The variants to show. Default: all.", many=True, metavar="A,B"),
    Option("gpu", str, "Estimate a call's time on this card, such as L40S or H100.", metavar="NAME"),
    Option("json", bool, "Print JSON, with every layer and kernel.", False),
)
OPTIONS["doctor"] = (Option("json", bool, "Print JSON.", False),)
