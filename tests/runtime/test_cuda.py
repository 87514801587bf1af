"""trtcmp's CUDA module, on the stand-in and on a GPU; and that the stand-in catches what a GPU would."""

import gc
import re
import threading
from pathlib import Path

import pynvml
import pytest
import torch

import trtcmp
from tests.support.fake_cuda import fake_cuda
from trtcmp._core.device import cuda


@pytest.fixture
def gpu():
    with fake_cuda() as gpu:
        yield gpu


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    if request.param == "stand-in":
        request.getfixturevalue("gpu")


def ones():
    return torch.ones(3, device=cuda.device())


@pytest.mark.parametrize("inference", [False, True])
def test_capture_computes_nothing_and_replay_reads_the_same_buffers(any_gpu, inference):
    with torch.inference_mode(inference):
        x, total = ones(), ones()
        graph = cuda.capture(lambda: total.add_(x[None].to(torch.float16).reshape(3)) * 2)
        assert total.tolist() == [2, 2, 2]  # the warm-up alone
        x.fill_(10)
        graph.replay()
        assert graph.result.tolist() == [24, 24, 24]


def test_replay_freezes_python_and_host_tensors(any_gpu):
    x, table, calls = ones(), torch.tensor([1.0, 2.0, 3.0, 4.0]), []

    def step():
        calls.append(None)
        return x * table[len(calls)].sqrt() ** 2 + table[0].item()

    graph = cuda.capture(step)
    table.zero_()
    graph.replay()
    graph.replay()
    assert len(calls) == 2
    assert graph.result.tolist() == pytest.approx([4, 4, 4])


FAULTS = {
    "item": lambda x: x * x[0].item(),
    "branch": lambda x: x + 1 if x.sum() > 0 else x,
    "download": lambda x: x.cpu(),
    "mask": lambda x: x[x > 0],
    "index by a device scalar": lambda x: x[x[0].long()],
    "nonzero": lambda x: x.nonzero(),
    "tensor from data": lambda x: x * torch.tensor([1.0, 2.0, 3.0], device=x.device),
    "scalar from data": lambda x: x * torch.tensor(2.0, device=x.device),
    "upload": lambda x: x * torch.ones(3).to(x.device),
    "copy": lambda x: x.copy_(torch.ones(3)),
    "list index": lambda x: x[[0, 2]],
    "synchronize": lambda x: cuda.synchronize(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_capture_leaves_things_usable(any_gpu, fault):
    x = ones()
    stream = cuda.torch_cuda.current_stream()
    with pytest.raises(cuda.CaptureError, match="capture failed"):
        cuda.capture(lambda: FAULTS[fault](x))
    assert cuda.torch_cuda.current_stream() == stream
    assert cuda.capturing() is None
    assert gc.isenabled()
    graph = cuda.capture(lambda: x + 1)
    graph.replay()
    assert graph.result.tolist() == [2, 2, 2]


def test_an_error_in_the_warm_up_is_not_blamed_on_capture(any_gpu):
    with pytest.raises(ZeroDivisionError):
        cuda.capture(lambda: 1 / 0)


def test_marks_time_the_work_between_them(any_gpu):
    start = cuda.mark()
    ones().exp()
    assert cuda.elapsed_ms(start, cuda.mark()) > 0


def test_the_device_is_told_from_the_host(any_gpu):
    assert cuda.available()
    assert cuda.on_gpu((ones() + 1).device)
    assert not cuda.on_gpu(ones().cpu().device)


def test_a_frozen_step_index_shows_on_replay(any_gpu):
    x, rates = ones(), iter([1.0, 2.0, 3.0, 4.0])
    graph = cuda.capture(lambda: x.mul_(next(rates)))
    graph.replay()
    graph.replay()
    assert x.tolist() == [4, 4, 4]  # and not 2 * 3


def test_a_result_is_garbage_until_replayed(gpu):
    x = ones()
    assert cuda.capture(lambda: x + 1).result.isnan().all()


def test_a_reallocated_buffer_is_caught(gpu):
    buffers = {"x": ones()}
    graph = cuda.capture(lambda: buffers["x"][:2] + 1)
    buffers["x"] = ones()
    with pytest.raises(AssertionError, match="reallocated"):
        graph.replay()


def test_unordered_streams_are_caught(gpu):
    x = ones()
    with cuda.torch_cuda.stream(cuda.new_stream()), pytest.raises(AssertionError, match="race"):
        x.add_(1)


def test_host_and_device_tensors_do_not_mix(gpu):
    with pytest.raises(RuntimeError, match="same device"):
        ones() + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        ones().numpy()


def test_a_module_moves_to_the_device_and_is_captured(any_gpu):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.GELU())
    with torch.no_grad():
        expected = model(torch.full((3,), 2.0))
        model.to(cuda.device())
        x = ones()
        graph = cuda.capture(lambda: model(x))
        x.fill_(2)
        graph.replay()
    torch.testing.assert_close(graph.result.cpu(), expected, atol=1e-3, rtol=1e-3)


def test_replays_and_waits_are_counted(gpu):
    x = ones()
    graph = cuda.capture(lambda: x + 1)
    before = gpu.synchronizations
    graph.replay()
    assert (gpu.replays, gpu.synchronizations) == (1, before)
    graph.result.cpu()
    x.copy_(torch.zeros(3))
    assert gpu.synchronizations == before + 2


def test_peak_memory_sees_what_was_freed_before_the_end(gpu, monkeypatch):
    sampled, read = threading.Event(), pynvml.nvmlDeviceGetMemoryInfo

    def spy(handle):
        if (info := read(handle)).used >= 1 << 20:
            sampled.set()
        return info

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", spy)
    with cuda.peak_memory() as seen:
        block = torch.empty(1 << 20, dtype=torch.uint8, device=cuda.device())
        assert sampled.wait(30)
        del block
    monkeypatch.undo()
    assert (seen.before_bytes, seen.peak_bytes, gpu.used_bytes) == (0, 1 << 20, 0)


def test_peak_memory_is_unknown_without_nvml(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with cuda.peak_memory() as seen:
        pass
    assert seen.peak_bytes is None


def test_the_stand_in_has_only_names_that_torch_has(gpu):
    assert set(vars(cuda.torch_cuda)) <= set(dir(torch.cuda))


def test_no_other_runtime_module_touches_torch_cuda():
    sources = [
        p
        for package in ("_core/device", "_leaves/fused_loop", "_leaves/ranks", "_runtime")
        for p in (Path(trtcmp.__file__).parent / package).rglob("*.py")
    ]
    uses = re.compile(r"torch\.cuda\.\w|torch import cuda")
    assert [path.name for path in sources if uses.search(path.read_text())] == ["cuda.py"]
