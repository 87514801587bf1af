"""Stable Diffusion 3 and 3.5."""

from trtcmp._core.pipelines.family import Family

FAMILY = Family(denoisers=("SD3Transformer2DModel",), skip_list=lambda denoiser: ["proj_out"])
