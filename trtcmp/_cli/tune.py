"""`trtcmp tune`."""

from typing import Annotated

from typer import Argument, Exit, Option


def tune(
    bundle: Annotated[str, Argument(help="A folder that `trtcmp build` made.")],
    variant: Annotated[str, Option(help="The variant to start from. It stays as it is.")],
    min_psnr: Annotated[float | None, Option(metavar="DB", help="The mean PSNR to reach.")] = None,
    min_quantized: Annotated[
        float | None, Option(metavar="SHARE", help="The share of multiply-adds to keep in 8 bits: 0.9.")
    ] = None,
    name: Annotated[str | None, Option(help="The new variant. Default: int8-30db, or int8-90pct.")] = None,
    out: Annotated[
        str | None, Option(help="The folder for the recipe and report. Default: runs/<bundle>-<name>.")
    ] = None,
    prompts: Annotated[str | None, Option(help="A prompt file. Default: the built-in tuning set.")] = None,
    rank_samples: Annotated[int, Option(help="Samples to rank each layer on.")] = 2,
    search_samples: Annotated[int, Option(help="Samples to score each trial on.")] = 8,
    confirm_samples: Annotated[int, Option(help="Unseen samples to confirm the result on.")] = 16,
    groups: Annotated[int, Option(help="With more layers than this, neighbours are ranked together.")] = 100,
    model: Annotated[str | None, Option(help="Where the source model is, if it has moved.")] = None,
    runtime: Annotated[str, Option(envvar="TRTCMP_RUNTIME", help="auto, tensorrt or onnxruntime.")] = "auto",
    offload: Annotated[bool, Option("--offload", help="Keep components off the GPU when idle.")] = False,
) -> None:
    """Return the fewest layers to 16 bits that reach a quality, or the best within a budget."""
    options = dict(locals())
    from trtcmp._api import tune
    from trtcmp._tune.report import summary

    tuning = tune(**options)
    print(summary(tuning))
    raise Exit(0 if tuning.verdict == "pass" else 1)
