"""The size that an edit gets when it names none."""

import pytest

from miniatures import image_transformers, unets
from trtcmp._leaves.server.sizes import ServedSizes
from trtcmp._leaves.server.worker import size_step


@pytest.mark.parametrize(
    ("picture", "expected"),
    [
        ((512, 768), (512, 768)),
        ((601, 803), (608, 800)),
        ((4000, 3000), (1024, 768)),
        ((300, 200), (768, 512)),
        ((2050, 1000), (1024, 512)),
        ((3000, 1000), None),
    ],
)
def test_a_picture_keeps_its_size_or_else_its_proportions(picture, expected):
    assert ServedSizes((512, 1024), (512, 1024), step=16).nearest(picture) == expected


@pytest.mark.parametrize(
    ("make", "latents_per_token"),
    [(unets.sd15, 1), (image_transformers.flux, 2), (image_transformers.sd3, 2)],
)
def test_a_side_is_a_whole_number_of_tokens(make, latents_per_token):
    pipeline = make()
    pixels_per_latent = 2 ** (len(pipeline.vae.config.block_out_channels) - 1)
    assert size_step(pipeline) == pixels_per_latent * latents_per_token
