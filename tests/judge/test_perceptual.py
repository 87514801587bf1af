import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from skimage import data

from trtcmp._compare.gates import thresholds
from trtcmp._compare.scoring import Scoring, check_scoring, score_frames
from trtcmp._config.sampling import Sampling
from trtcmp._core.metrics import perceptual
from trtcmp._core.metrics.schema import SampleResult
from trtcmp._leaves.score import score
from trtcmp._util.errors import InputError

EMPTY = SampleResult(index=0, seed=0, prompt=None, file=None, reference_file=None, metrics=None)


@pytest.fixture(autouse=True)
def fresh_networks():
    yield
    perceptual.load.cache_clear()


def distance(name, reference, candidate):
    return score_frames(EMPTY, np.array(reference), np.array(candidate), Scoring(perceptual=name)).metrics[
        name
    ]


@pytest.mark.trained
def test_dinov2_sees_content_where_psnr_sees_a_shift():
    astronaut = data.astronaut()
    here, shifted, other = (
        astronaut[:500, :500],
        astronaut[12:, 12:],
        np.dstack([data.camera()[:500, :500]] * 3),
    )
    assert distance("dinov2", [here], [here]) == pytest.approx(0, abs=1e-6)
    assert 0 < distance("dinov2", [here], [shifted]) < 0.1 < 0.5 < distance("dinov2", [here], [other])


def test_lpips_gets_what_its_package_expects(monkeypatch, capsys):
    """The stand-in has the interface of lpips 0.1.4: NCHW in [-1, 1], and an Nx1x1x1 result."""

    def make(net, verbose):
        assert (net, verbose) == ("alex", False)
        print("Downloading AlexNet")

        def forward(in0, in1):
            assert in0.shape == in1.shape == (1, 3, 32, 40) and (in0.min(), in0.max()) == (-1, 1)
            return (in0 - in1).abs().mean((1, 2, 3), keepdim=True)

        return forward

    monkeypatch.setitem(sys.modules, "lpips", SimpleNamespace(LPIPS=make))
    image = np.zeros((32, 40, 3), np.uint8)
    image[16:] = 255
    assert distance("lpips", [image, image], [image, 255 - image]) == pytest.approx(1)
    assert not capsys.readouterr().out
    with pytest.raises(InputError, match="at least 31 pixels"):
        distance("lpips", [image[:, :30]], [image[:, :30]])


def test_a_limit_on_a_perceptual_metric_has_it_computed_and_gated(monkeypatch, tmp_path):
    monkeypatch.setitem(perceptual.NETWORKS, "lpips", (lambda: lambda reference, candidate: 0.3, ""))
    monkeypatch.setitem(perceptual.NETWORKS, "dinov2", (lambda: lambda reference, candidate: 0.1, ""))
    Image.fromarray(data.astronaut()[:64, :64]).save(path := tmp_path / "a.png")
    result = score(path, path, thresholds(max_lpips=0.2, max_dinov2=0.2), Scoring())
    assert [(gate.name, gate.status) for gate in result.gates[-2:]] == [("lpips", "fail"), ("dinov2", "pass")]


def test_a_metric_that_cannot_be_computed_is_an_early_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "lpips", None)
    with pytest.raises(InputError, match="pip install 'lpips"):
        check_scoring(Scoring(perceptual=("LPIPS",)))
    with pytest.raises(InputError, match="16x16"):
        check_scoring(Scoring(perceptual=("lpips",)), Sampling(height=16, width=16))
    with pytest.raises(InputError, match="Did you mean 'dinov2'"):
        Scoring(perceptual="lpips,dino")
