import functools

import numpy as np
import pytest
import torch
from PIL import Image

import trtcmp
from examples import multiview_edm
from harness import building
from miniatures import unets
from tests.support.stock import build_reference, reference_image, same
from trtcmp import InputError, Model
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.inputs.media import read_frames
from trtcmp._core.loaders.source import resolve


@pytest.mark.slow
def test_the_example_builds_real_plans_and_scores_each_view(tmp_path, capsys):
    with building.stages_in_process():
        report = multiview_edm.main(tmp_path)
    assert report.verdict == "pass" and "view 2: " in capsys.readouterr().out
    assert all(20 < report.candidates["fp8"].metrics[f"view_{view}.psnr_db"].mean < 100 for view in range(3))
    denoiser = open_bundle(tmp_path / "bundle").manifest.variants["fp8"].components["denoiser"]
    assert [spec.name for spec in denoiser.signature.inputs] == [
        "video",
        "timestep",
        "guide",
        "views",
        "text",
    ]
    assert denoiser.quantized and (tmp_path / "bundle" / denoiser.plan).stat().st_size > 20_000

    torch.manual_seed(0)
    module, calls = multiview_edm.Denoiser().eval(), []
    module.register_forward_hook(lambda *_: calls.append(1))
    guide, mask = (Image.open(tmp_path / name).resize((16, 16)) for name in ("guide.png", "mask.png"))
    options = {"prompt": ["a wet road"], "image": [guide.convert("RGB")], "mask_image": [mask]}
    with torch.no_grad():
        video = multiview_edm.sample(
            module, [torch.Generator().manual_seed(1)], height=16, width=16, guide_scale=1.2, **options
        )
    assert len(calls) == 3 * 8
    assert same(read_frames(tmp_path / "run/reference/0001"), np.rint(255 * video[0].movedim(1, -1).numpy()))


class Net(torch.nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.gain = torch.nn.Conv2d(3, 3, 1), gain

    def forward(self, x, sigma=1.0):
        return self.conv(x) * self.gain * sigma


def draw(denoiser, generators, num_inference_steps=2, strength=1.0):
    x = torch.stack([torch.randn(3, 8, 8, generator=generator) for generator in generators])
    for _ in range(num_inference_steps):
        x = x - strength * denoiser(x)
    return x.sigmoid()


def test_one_of_diffusers_modules_takes_a_sampler_of_ones_own(tmp_path):
    def sample(unet, generators, *, height, width, num_inference_steps):
        x = torch.randn(len(generators), 3, height, width)  # with no generator
        for step in range(num_inference_steps):
            x = x - unet(x, 100 * step).sample
        return x.sigmoid()

    model = Model(unets.ddpm().unet, sample)
    bundle = build_reference(model, tmp_path / "b", height=12, width=8)
    actual = reference_image(bundle, tmp_path / "run", model=model, prompt=None, samples=1, seed=5)
    torch.manual_seed(5)
    wanted = sample(model.denoiser, [None], height=12, width=8, num_inference_steps=3)
    assert same(actual, np.rint(255 * wanted[0].movedim(0, -1).detach().numpy()))
    with pytest.raises(InputError, match="Pass that as model="):
        trtcmp.compare(bundle, tmp_path / "run", candidate="reference")


def test_the_key_follows_weights_code_and_the_values_that_they_use():
    def closing_over(scale):
        return lambda denoiser, generators: draw(denoiser, generators) * scale

    edited = Net()
    edited.conv.bias.data += 1
    models = [
        Model(Net(), draw),
        Model(edited, draw),
        Model(Net(gain=2.0), draw),
        Model(Net(), functools.partial(draw, strength=0.5)),
        Model(Net(), functools.partial(draw, strength=0.6)),
        Model(Net(), closing_over(torch.ones(1))),
        Model(Net(), closing_over(torch.zeros(1))),
        Model(Net(), lambda denoiser, generators: draw(denoiser, generators) * 0.5),
        Model(Net(), lambda denoiser, generators: draw(denoiser, generators) * 0.6),
    ]
    assert len({resolve(model).digest for model in models}) == len(models)


def test_an_unchanged_model_is_reused_and_left_as_it_was(tmp_path, capsys):
    model = Model(Net(), draw)
    before = set(vars(model.denoiser))
    build_reference(model, tmp_path / "b")
    capsys.readouterr()
    for again in (model, Model(Net(), draw)):
        build_reference(again, tmp_path / "b")
    assert "Exporting" not in capsys.readouterr().err and set(vars(model.denoiser)) == before


def by_float(denoiser, generators, num_inference_steps):
    return sum(
        denoiser(torch.ones(len(generators), 3, 8, 8), 0.1 * step) for step in range(num_inference_steps)
    )


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Net(), {}, r"trtcmp.Model\(module, sample\)"),
        (Model(draw, Net()), {}, "not a torch module"),
        (Model(Net(), lambda denoiser: None), {}, "must be a function like"),
        (Model(torch.nn.Sequential(Net(), torch.nn.Dropout()), draw), {}, r"Call \.eval\(\)"),
        (
            Model(Net(), draw),
            {"height": 8},
            "--height would have no effect: The sampler draw takes no height",
        ),
        (Model(Net(), draw), {"pipeline_args": {"strenght": 1}}, "Did you mean 'strength'"),
        (Model(Net(), draw), {"lora": "a.safetensors"}, "loaded already"),
        (Model(Net(), by_float), {}, "sigma is 0.0 in one call and 0.1 in another"),
        (Model(Net(), lambda d, g, num_inference_steps: draw(d, g)[0]), {}, r"shape \(3, 8, 8\), but must"),
    ],
)
def test_mistakes_are_named(tmp_path, model, options, message):
    with pytest.raises(InputError, match=message):
        build_reference(model, tmp_path / "b", **options)
