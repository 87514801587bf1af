"""What the newer denoisers do, in small models with no family. PyTorch's own answers are the reference."""

import numpy as np
import pytest
import torch

import trtcmp
from harness.building import build
from tests.support.operators import unchecked_operators
from tests.support.stock import saved_image
from trtcmp import InputError, StageError

WIDTH = 12


class Denoiser(torch.nn.Module):
    """`step(self, tokens, text, extra)` is the trait. `text` is a list, with a tensor for each prompt."""

    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.inner, self.outer = step, torch.nn.Linear(3, WIDTH), torch.nn.Linear(WIDTH, 3)
        self.tables = [torch.polar(torch.ones(16, 3), torch.randn(16, 3)) for _ in range(2)]
        self.register_buffer("turns", torch.randn(16, 6, dtype=torch.complex64))

    def forward(self, sample, text, extra=None):
        tokens = self.step(self, self.inner(sample), text, extra)
        return [self.outer(tokens + text[0].mean(0))]


def model(step, extra=lambda prompt: None, tokens=None):
    def sample(denoiser, generators, prompt):
        codes = torch.tensor([float(code) for code in f".{prompt[0]}".encode()])[:tokens]
        text = (codes[:, None] * torch.arange(1, WIDTH + 1)).sin()
        noise = torch.randn(1, 16, 3, generator=generators[0])
        return denoiser(noise, [text], extra(prompt[0]))[0].sigmoid().mT.reshape(1, 3, 4, 4)

    return trtcmp.Model(Denoiser(step).eval(), sample)


def rotated(x, turns):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


def stored_tables(self, x, text, extra):
    places = torch.arange(self.tables[0].shape[0]).flip(0)
    turns = torch.cat([table.to(x.device)[places] for table in self.tables], dim=-1)
    return rotated(x, (turns * self.turns.conj()).unsqueeze(0))


def computed_tables(self, x, text, extra):
    turns = torch.zeros(16, 6, dtype=torch.complex64)
    turns[:, :2] = torch.exp(1j * x[0, :, :2])
    turns[:, 2:] = torch.polar(x[0, :, 2:6].abs(), x[0, :, 6:10]).split([1, 3], dim=1)[0]
    return rotated(x, turns) + turns.real[:, :1]


def written_slices(self, x, text, extra):
    y, mask = x * 1, x > 0
    y[..., 1::3] = x[..., :4] * 2
    y[:, -3:, 0] = x[0, 0, :3]
    y[0, 2] = 0.5
    mask[:, :, -1] = True
    return y * mask.masked_fill(x > 1, False).float()


def written_by_index(self, x, text, extra):
    y, places = x * 1, torch.arange(1, 9, 3)
    y[..., places] = x[..., places] * 2
    y[..., [0, 2]] = x[..., 5:7]
    return y


def sorted_by_masks(self, x, text, masks):
    (one, other), (first, second) = x[0].split([6, 10]), masks.split([6, 10])
    pieces = [other[second], one[first], torch.zeros_like(one[~first]), other[~second]]
    marks = torch.cat([first[first], second[~second], second[second], first[~first]], dim=0)
    return (torch.cat(pieces) + marks[:, None].float())[None]


def letters(prompt):
    """A mask with holes, and all false for an empty prompt."""
    return torch.tensor([letter.isalpha() for letter in prompt.ljust(16)[:16]])


def built(traits, folder):
    return build(traits, folder, precision="none", calibration_size=1, dtype="fp32", num_inference_steps=None)


@pytest.mark.parametrize(
    "traits",
    [
        model(stored_tables),
        model(computed_tables),
        model(lambda self, x, text, turns: rotated(x, turns), lambda _: torch.arange(6) * (1 - 2j) / 5),
        model(written_slices),
        model(written_by_index),
        model(sorted_by_masks, letters),
    ],
    ids=["stored complex tables", "computed ones", "a complex argument", "slices", "indices", "masks"],
)
def test_it_is_exported_for_prompts_of_any_length(traits, tmp_path):
    bundle, prompts = built(traits, tmp_path / "bundle"), ["a", "a long tail " * 40]
    assert not unchecked_operators(bundle)
    trtcmp.compare(bundle, tmp_path / "run", prompt=prompts, candidate="reference", model=traits)
    for seed, prompt in enumerate(prompts):
        wanted = traits.sample(traits.denoiser, [torch.Generator().manual_seed(seed)], [prompt])
        wanted = wanted[0].permute(1, 2, 0).detach().numpy() * 255
        assert np.abs(saved_image(tmp_path / "run", seed) - wanted).max() < 0.51


def test_tokens_that_a_mask_drops_keep_their_changing_count(tmp_path):
    def step(self, x, text, mask):
        return x + torch.cat([x[0][mask], x[0][~mask], x[0][~mask] * 2]).mean(0)

    assert "NonZero of BOOL" in unchecked_operators(built(model(step, letters), tmp_path / "bundle"))


def length(prompt):
    return torch.tensor([len(prompt)])


@pytest.mark.parametrize(
    ("traits", "error", "message"),
    [
        (model(lambda self, x, text, n: x * n.item() / 99, length, tokens=1), StageError, "in Python"),
        (model(lambda self, x, text, n: x + len(text[0]) / 99), StageError, "in Python"),
        (model(lambda self, x, text, n: x * n, len), InputError, "extra depends on the prompt"),
        (model(lambda self, x, *_: rotated(x, self.turns.sqrt())), StageError, "this sqrt without them"),
    ],
    ids=["a value", "a shape", "an argument", "complex arithmetic"],
)
def test_what_a_graph_cannot_follow_is_refused(traits, error, message, tmp_path):
    with pytest.raises(error, match=message):
        built(traits, tmp_path / "bundle")
