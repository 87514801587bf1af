"""The options that `score` and `compare` share. Name each parameter as `thresholds` names it."""

from typing import Annotated

import typer

GateName = Annotated[
    str, typer.Option("--gate", metavar="NAME", help="Thresholds: recommended, good, strict or none.")
]
MinPsnr = Annotated[float | None, typer.Option("--min-psnr", metavar="DB", help="Lowest mean PSNR.")]
MaxMae = Annotated[
    float | None, typer.Option("--max-mae", help="Highest mean absolute error, in levels of 255.")
]
MinCosine = Annotated[float | None, typer.Option("--min-cosine", help="Lowest mean cosine similarity.")]
MaxRelativeL2 = Annotated[float | None, typer.Option("--max-relative-l2", help="Highest mean relative L2.")]
MinWorstPsnr = Annotated[
    float | None, typer.Option("--min-worst-psnr", metavar="DB", help="Lowest PSNR of any one sample.")
]
MaxLatencyRatio = Annotated[
    float | None, typer.Option("--max-latency-ratio", help="Highest latency over the reference's.")
]
MaxMemoryRatio = Annotated[
    float | None, typer.Option("--max-memory-ratio", help="Highest engine memory over the reference's.")
]
Views = Annotated[
    int, typer.Option("--views", min=1, metavar="N", help="Camera views joined along time in each video.")
]
Perceptual = Annotated[
    str | None, typer.Option("--perceptual", metavar="NAMES", help="Also compute dinov2, lpips or both.")
]
