"""Which of its calls calibration keeps."""

import torch

from trtcmp._build.calibration import GoldenCallRecorder
from trtcmp._core.quantization.statistics import InputReservoir, kept_calls


def test_kept_calls_fit_the_budget_and_cover_the_steps(tmp_path):
    reservoir = InputReservoir(tmp_path / "calls", budget_bytes=200_000)
    for trajectory in range(40):
        for step in range(30):
            reservoir.offer(
                "unet", trajectory, {"sample": torch.full((500,), step)}, {"output": torch.zeros(100)}
            )
    calls = kept_calls(tmp_path / "calls", "unet")
    assert 180_000 < sum(call.path.stat().st_size for call in calls) <= 200_000
    assert all(len([call for call in calls if call.step // 10 == third]) >= 10 for third in range(3))
    assert len({call.trajectory for call in calls}) > 30
    assert all(call.load()[0]["sample"][0] == call.step for call in calls)


def test_golden_calls_are_an_early_a_middle_and_a_late_call(tmp_path):
    for count, expected in ((1, (0,)), (3, (0, 1, 2)), (20, (0, 8, 19)), (1000, (0, 512, 999))):
        recorder = GoldenCallRecorder(tmp_path)
        for index in range(count):
            recorder.offer("unet", index, {"sample": torch.zeros(1)}, {})
        assert recorder.save({}) == {"unet": expected}
