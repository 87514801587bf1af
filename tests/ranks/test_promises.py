"""Whatever a pipeline does between its two calls, it gets what it would have got in one process."""

import pytest
import torch

from trtcmp._leaves.ranks.guidance import Branches
from trtcmp._runtime.steps import EngineCall, Step, run_on_engine
from trtcmp._util.errors import InputError


class Teams:
    def __init__(self):
        self.events = []

    def run(self, inputs):
        self.events.append("run")
        return {"output": inputs["sample"] * inputs["text"]}

    def start(self, inputs):
        self.events.append("start")
        self._due = {"output": inputs["sample"] * inputs["text"]}

    def finish(self):
        self.events.append("finish")
        return self._due


def changed_later(first, latents):
    scale = torch.full((1,), 2.0)
    result = first * scale
    scale.zero_()
    return result


def in_place(first, latents):
    part = first[:, :2]
    first += 1
    return part


DEFERRED = [
    lambda first, latents: first,
    lambda first, latents: first[:, : latents.size(1) - 1],
    lambda first, latents: first.chunk(2, dim=1)[1],
    lambda first, latents: (0.5 * latents - 2 * first.float()).to(torch.bfloat16),
    lambda first, latents: -torch.stack(list(first.unbind(0))).reshape(first.shape[0], -1) / 3,
    changed_later,
]
WAITING = [
    lambda first, latents: first / first.norm(),
    lambda first, latents: latents * first.max().item(),
    in_place,
]


def step(branches, teams, between, seed):
    latents = torch.randn(1, 4, 3, generator=torch.Generator().manual_seed(seed))

    def call(text):
        inputs = {"sample": latents, "text": torch.tensor([text])}
        engine_call = EngineCall("unet", teams, inputs, torch.float32, teams.run)
        return branches.around_call(Step(), engine_call, run_on_engine)["output"]

    first = between(call(3.0), latents)
    second = between(call(5.0), latents)
    guided = second + 7 * (first - second)
    wanted_first, wanted_second = (between(latents * text, latents) for text in (3.0, 5.0))
    assert torch.equal(guided, wanted_second + 7 * (wanted_first - wanted_second))
    return guided


@pytest.mark.parametrize("between", DEFERRED)
def test_both_teams_work_at_once(between):
    branches, teams = Branches(None), Teams()
    with branches.batch(1):
        results = [step(branches, teams, between, seed) for seed in range(2)]
    assert teams.events[-3:] == ["start", "run", "finish"]
    assert all(type(value) is torch.Tensor for value in results)


@pytest.mark.parametrize("between", WAITING)
def test_a_later_step_may_wait_but_the_first_is_refused(between):
    branches, teams = Branches(None), Teams()
    with branches.batch(1):
        step(branches, teams, DEFERRED[0], 0)
        step(branches, teams, between, 1)
    with pytest.raises(InputError, match="two guidance branches"), branches.batch(1):
        step(branches, teams, between, 0)
    assert teams.events.count("start") == teams.events.count("finish")
