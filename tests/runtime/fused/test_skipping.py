"""Skipped steps in the fused loop and in the pipeline's own, with each scheduler and form of guidance."""

from dataclasses import replace

import numpy as np
import pytest

from tests.runtime.fused.test_replay import CASES, FIRST, SECOND, STEPS
from tests.support.fusing import frames, on_stand_in, runners
from trtcmp._bundle.schedule import SkipSchedule
from trtcmp._core.device import cuda
from trtcmp._leaves.fused_loop.serving import FusedLoops
from trtcmp._leaves.tuning import step_fitting, step_recording


def schedule_for(runner):
    """Fitted to one run, with every other step skipped."""
    run = step_recording.record_batch(runner, [FIRST])
    values = np.concatenate([*run.values] * 2, dtype=float)
    runs = step_fitting.RecordedRuns(values @ values.T, run.response, tuple(run.starts), 1e-3)
    return SkipSchedule(settings={}, steps=step_fitting.fit(runs, range(0, len(runs), 2))[0])


@pytest.mark.parametrize("case", [case for case in CASES if not case.endswith(" v")])
def test_both_loops_skip_alike_and_the_fused_one_is_one_launch(case):
    make, options = CASES[case]
    sampling = STEPS.with_(**options)
    schedule = schedule_for(runners(make(), sampling)[1])
    with on_stand_in(make) as (pipeline, gpu):
        _, full = runners(pipeline, sampling, device=cuda.device())
        fused, unfused = (replace(full, loops=FusedLoops(mode, schedule)) for mode in ("fused", "pipeline"))
        (engine,) = full.engines.values()
        frames(fused, FIRST)
        calls, replays = engine.calls, gpu.replays
        (replayed,) = fused.generate([SECOND])
        assert (gpu.captures, gpu.replays - replays, engine.calls - calls) == (1, 1, 0)
        (wanted,) = unfused.generate([SECOND])
        each_step = 2 if case in ("flux two calls", "qwen rescaled guidance") else 1
        assert replayed.engine_calls == wanted.engine_calls == engine.calls - calls
        assert replayed.engine_calls == len(schedule.computed) * each_step
        assert np.array_equal(replayed.frames, wanted.frames) and np.isfinite(replayed.frames).all()
