"""A pipeline object that its user has modified is built as it computes, or refused by the change's name."""

import diffusers
import pytest
import torch

from miniatures import image_transformers, unets
from tests.support.stock import build_reference, reference_image, same, stock_image
from trtcmp import InputError
from trtcmp._core.loaders.objects import describe


def halve(module, inputs, output):
    return output / 2


def halve_first(module, inputs, output):
    return (output[0] / 2,)


def replace_forward(pipeline):
    forward = pipeline.unet.forward
    pipeline.unet.forward = lambda *args, **kwargs: forward(*args, **kwargs)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.5, 1.6), "disable_freeu"),
        (lambda pipe: pipe.unet.register_forward_hook(halve_first), "halve_first"),
        (lambda pipe: pipe.unet.enable_layerwise_casting(torch.float16, torch.float32), "layerwise_casting"),
        (lambda pipe: setattr(pipe, "unet", torch.compile(pipe.unet)), "torch.compile"),
        (replace_forward, "unet.forward has been replaced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_no_graph_can_hold_is_refused(modify, message, tmp_path):
    modify(pipeline := unets.sd15())
    with pytest.raises(InputError, match=message):
        build_reference(pipeline, tmp_path / "bundle")


def test_a_step_cache_is_refused(tmp_path):
    pipeline = image_transformers.flux()
    pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.1))
    with pytest.raises(InputError, match=r"FirstBlockCacheConfig.*disable_cache"):
        build_reference(pipeline, tmp_path / "bundle", **image_transformers.SIZE)


def test_a_hook_on_a_layer_is_built_in_even_if_it_comes_after_a_build(tmp_path):
    pipeline = unets.sd15()
    bundle, plain = build_reference(pipeline, tmp_path / "bundle"), stock_image(pipeline)
    pipeline.unet.conv_out.register_forward_hook(halve)
    expected = stock_image(pipeline)
    build_reference(pipeline, bundle)
    assert same(reference_image(bundle, tmp_path / "run", model=pipeline), expected)
    assert not same(plain, expected)


def test_the_digest_follows_an_adapters_strength_and_not_the_pipelines_use():
    from peft import LoraConfig

    pipeline = unets.sd15()
    pipeline.unet.add_adapter(LoraConfig(r=2, target_modules=["to_v"]), "ink")
    digests = [describe(pipeline).digest]
    stock_image(pipeline)
    assert describe(pipeline).digest == digests[0]
    for change in (lambda: pipeline.set_adapters(["ink"], [0.2]), pipeline.disable_lora):
        change()
        digests.append(describe(pipeline).digest)
    assert len(set(digests)) == 3
