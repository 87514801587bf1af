"""`trtcmp score`."""

from pathlib import Path
from typing import Annotated

import typer

from trtcmp._cli import gate_options as options


def score(
    reference: Annotated[Path, typer.Argument(metavar="A", help="The reference: an image, video or folder.")],
    candidate: Annotated[Path, typer.Argument(metavar="B", help="What is judged against it.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every sample.")] = False,
    frames: Annotated[
        bool, typer.Option("--frames", help="Read each folder as one video's frames, not as samples.")
    ] = False,
    gate: options.GateName = "recommended",
    min_psnr: options.MinPsnr = None,
    max_mae: options.MaxMae = None,
    min_cosine: options.MinCosine = None,
    max_relative_l2: options.MaxRelativeL2 = None,
    min_worst_psnr: options.MinWorstPsnr = None,
    views: options.Views = 1,
    perceptual: options.Perceptual = None,
) -> None:
    """Judge images or videos that anything made.

    Two folders are paired by file name. The exit status is 1 if a gate fails.
    """
    from trtcmp._judge import Scoring, thresholds
    from trtcmp._judge.score import score as score_paths
    from trtcmp._report.terminal import print_score

    limits = thresholds(
        gate,
        min_psnr=min_psnr,
        max_mae=max_mae,
        min_cosine=min_cosine,
        max_relative_l2=max_relative_l2,
        min_worst_psnr=min_worst_psnr,
    )
    scoring = Scoring.parse({"views": views, "perceptual": perceptual}, "Scoring")
    result = score_paths(reference, candidate, limits, scoring, frames)
    if as_json:
        print(result.model_dump_json(indent=1))
    else:
        print_score(result)
    raise typer.Exit(0 if result.verdict == "pass" else 1)
