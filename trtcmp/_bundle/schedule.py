"""Defines schedule.json: at which steps a variant calls its denoiser, and what its scheduler gets at each."""

from typing import Literal, Self

from pydantic import model_validator

from trtcmp._util.records import Record

FORMAT_VERSION = 1
SCHEDULE = "schedule.json"
MAX_STEPS = 250
MAX_BYTES = 8 << 20

Kind = Literal["latents", "output"]  # as they reach the scheduler's step: the output is after guidance


class Term(Record):
    """One step's latents or output, times a weight."""

    kind: Kind
    step: int
    weight: float


class ScheduledStep(Record):
    """One step. The scheduler gets the sum of its terms in place of the denoiser's output."""

    computed: bool
    terms: tuple[Term, ...]


class SkipSchedule(Record):
    """The steps of a denoising loop, some of which call no denoiser."""

    format_version: int = FORMAT_VERSION
    # What it was fitted for, as JSON: the scheduler's class, "scheduler.<config>" and the loop's arguments.
    settings: dict[str, str]
    steps: tuple[ScheduledStep, ...]  # one for each call of the scheduler

    @model_validator(mode="after")
    def _causal(self) -> Self:
        """Refuse a step that needs a later step's values, or the output of a step that is skipped."""
        for index, step in enumerate(self.steps):
            known = (
                0 <= term.step <= index and (term.kind == "latents" or self.steps[term.step].computed)
                for term in step.terms
            )
            if not (step.terms and all(known) and self.steps[0].computed):
                raise ValueError(f"step {index} needs what no step before it gives")
        return self

    @property
    def computed(self) -> list[int]:
        """The indices of the steps that call the denoiser."""
        return [index for index, step in enumerate(self.steps) if step.computed]
