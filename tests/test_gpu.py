import pytest
import torch

from tests.support.fake_driver import Card, fake_driver
from trtcmp._core.device import cuda
from trtcmp._util.hardware import find_gpu, nvml_handle

T4 = Card("Tesla T4", (7, 5), 16 << 30, lambda: 1)
H100 = Card("NVIDIA H100", (9, 0), 80 << 30, lambda: 2)
INSTANCE = Card("NVIDIA H100 MIG 1g.10gb", (9, 0), 10 << 30, lambda: 3, parent=H100)


def peak_bytes():
    with cuda.peak_memory() as seen:
        pass
    return seen.peak_bytes


@pytest.mark.parametrize(
    ("cards", "environment", "expected"),
    [
        ((T4, H100), {}, H100),
        ((T4, H100), {"CUDA_VISIBLE_DEVICES": "1,0"}, T4),
        ((T4, H100), {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, T4),
        ((T4, H100), {"CUDA_VISIBLE_DEVICES": T4.label[:12]}, T4),
        ((INSTANCE,), {}, INSTANCE),
        ((T4, INSTANCE), {"CUDA_VISIBLE_DEVICES": INSTANCE.label}, INSTANCE),
    ],
)
def test_the_gpu_that_is_named_and_measured_is_cudas(cards, environment, expected):
    with fake_driver(*cards, **environment):
        gpu = find_gpu()
        assert (gpu.name, gpu.memory_bytes, gpu.driver) == (expected.name, expected.memory_bytes, "610.0")
        assert gpu.target == "sm{}{}".format(*expected.capability)
        assert peak_bytes() == expected.used_bytes()


@pytest.mark.parametrize("visible", ["", "-1", "2", "none"])
def test_hidden_gpus_are_not_found(visible):
    with fake_driver(T4, H100, CUDA_VISIBLE_DEVICES=visible):
        assert find_gpu() is None and peak_bytes() is None


def test_a_gpu_is_found_when_only_one_library_answers():
    with fake_driver(INSTANCE, cuda=False):
        assert (find_gpu().name, find_gpu().memory_bytes, peak_bytes()) == (H100.name, None, None)
    with fake_driver(T4, nvml=False):
        assert (find_gpu().name, find_gpu().driver, peak_bytes()) == (T4.name, None, None)


@pytest.mark.gpu
def test_on_a_gpu_the_driver_agrees_with_torch():
    gpu, theirs = find_gpu(), torch.cuda.get_device_properties(0)
    assert (gpu.name, gpu.target) == (theirs.name, f"sm{theirs.major}{theirs.minor}")
    assert gpu.memory_bytes == theirs.total_memory and nvml_handle() is not None
