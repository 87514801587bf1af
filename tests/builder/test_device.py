"""Where a build calibrates, and what it says of that."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from harness.building import build
from miniatures import unets
from tests.support.fake_driver import Card, fake_driver
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.device import cuda

QUICK = {"precision": "int8", "recipe": "max", "calibration_size": 1}


@contextmanager
def an_l4(*, torch_can_use_it=False, **driver):
    with (
        fake_driver(Card("NVIDIA L4"), **driver),
        mock.patch.multiple(cuda, available=lambda: torch_can_use_it, release=lambda: None),
    ):
        yield


def device_of(bundle):
    return open_bundle(bundle).manifest.variants["int8"].calibration.device


@pytest.mark.parametrize("driver", [{}, {"cuda": False}, {"nvml": False}])
def test_a_gpu_that_torch_cannot_use_is_refused_before_the_model_is_looked_for(tmp_path, driver):
    with an_l4(**driver), pytest.raises(InputError, match=r"cannot use the NVIDIA L4.*CUDA_VISIBLE_DEVICES"):
        build(tmp_path / "no model", tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_hiding_the_gpu_builds_on_the_cpu_unless_one_is_expected(saved, tmp_path, monkeypatch):
    model, out = saved(unets.ddpm), tmp_path / "bundle"
    with an_l4(CUDA_VISIBLE_DEVICES=""):
        for value, message in {"TensorRT": "needs an NVIDIA GPU", "tensort": "Did you mean"}.items():
            monkeypatch.setenv("TRTCMP_RUNTIME", value)
            with pytest.raises(InputError, match=message):
                build(model, out, **QUICK)
        monkeypatch.setenv("TRTCMP_RUNTIME", "auto")
        assert device_of(build(model, out, **QUICK)) == "cpu"


def test_an_object_on_the_cpu_is_not_recorded_as_on_the_gpu(tmp_path, capsys):
    with an_l4(torch_can_use_it=True), mock.patch.object(cuda, "device", lambda: torch.device("cpu")):
        assert device_of(build(unets.ddpm(), tmp_path / "bundle", **QUICK)) == "cpu"
    assert "on the CPU and is calibrated there" in capsys.readouterr().err
