"""`trtcmp compare`."""

from typing import Annotated, Any

from typer import Argument, Exit, Option

from trtcmp._cli import gate_options as gates
from trtcmp._cli.sampling_options import with_sampling


@with_sampling
def compare(
    bundle: Annotated[str, Argument(help="A folder that `trtcmp build` made.")],
    out: Annotated[str | None, Option(help="The run's folder. Default: runs/<bundle>.")] = None,
    prompt: Annotated[list[str] | None, Option(help="A prompt. Repeatable.")] = None,
    prompts: Annotated[str | None, Option(help="A prompt file. Default: the built-in set.")] = None,
    samples: Annotated[int | None, Option(help="Default: one for each given prompt, or 16.")] = None,
    seed: Annotated[int, Option(help="Sample i uses this seed plus i.")] = 0,
    reference: Annotated[str | None, Option(metavar="[BUNDLE:]V", help="What to compare against.")] = None,
    candidate: Annotated[
        list[str] | None, Option(metavar="[BUNDLE:]V", help="Repeatable. Default: all.")
    ] = None,
    model: Annotated[str | None, Option(help="Where the source model is, if it has moved.")] = None,
    runtime: Annotated[str, Option(envvar="TRTCMP_RUNTIME", help="auto, tensorrt or onnxruntime.")] = "auto",
    loop: Annotated[str, Option(help="auto, fused (all steps in one CUDA graph) or pipeline.")] = "auto",
    offload: Annotated[
        bool, Option("--offload", help="Keep encoders and decoder off the GPU when idle.")
    ] = False,
    gate: gates.GateName = "recommended",
    min_psnr: gates.MinPsnr = None,
    max_mae: gates.MaxMae = None,
    min_cosine: gates.MinCosine = None,
    max_relative_l2: gates.MaxRelativeL2 = None,
    min_worst_psnr: gates.MinWorstPsnr = None,
    max_latency_ratio: gates.MaxLatencyRatio = None,
    max_memory_ratio: gates.MaxMemoryRatio = None,
    require: Annotated[
        str | None,
        Option(envvar="TRTCMP_REQUIRE", help="Fail unless these were measured: plan,latency,memory."),
    ] = None,
    views: gates.Views = 1,
    perceptual: gates.Perceptual = None,
    noise_floor: Annotated[
        bool, Option("--noise-floor", help="Also score the reference against PyTorch.")
    ] = False,
    layers: Annotated[
        bool, Option("--layers", help="Also rank the layers by their error, and trace the drift per step.")
    ] = False,
    layers_budget: Annotated[
        float | None, Option(metavar="GIB", help="Memory for the tensors that --layers probes. Default: 2.")
    ] = None,
    warmup_runs: Annotated[int, Option(help="Runs before timing, on a GPU.")] = 2,
    measure_runs: Annotated[int, Option(help="Timed runs, on a GPU.")] = 10,
    baseline: Annotated[
        str | None, Option(metavar="RUN", help="Fail on a loss of PSNR against this earlier run.")
    ] = None,
    tolerance: Annotated[
        float | None, Option(metavar="DB", help="The loss that --baseline allows. Default: 0.5.")
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Make samples in N processes on Ray, each with one GPU.")
    ] = None,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Use this Ray cluster, and by default all its GPUs.")
    ] = None,
    **sampling: Any,
) -> None:
    """Run a bundle's variants against its reference, and give a verdict."""
    options = {key: value for key, value in locals().items() if key != "sampling"}
    from trtcmp._api import compare
    from trtcmp._report import print_summary

    report = compare(**options, **sampling)
    print_summary(report)
    raise Exit(0 if report.verdict == "pass" else 1)
