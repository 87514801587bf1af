"""A variant that cannot run here is refused if it was named. Otherwise it fails the run."""

from collections.abc import Sequence

from trtcmp._core import launch
from trtcmp._core.console import warn
from trtcmp._core.errors import InputError
from trtcmp._engines.runtimes import why_unrunnable
from trtcmp._runner.spec import Spec


def scorable(sides: Sequence[Spec], *, named: bool) -> tuple[list[Spec], dict[str, str], tuple[str, ...]]:
    """The sides to run, why each other one cannot, and the report's notes.

    `named` is whether --candidate chose the sides.
    """
    reasons = {side.label: why_unrunnable(side.variant, side.runtime) for side in sides}
    for side in () if named else sides[1:]:
        skipping = side.variant.skipping
        if side.variant.ranks > 1 and side.ranks > launch.world_size():
            reasons[side.label] = launch.wrong_count("it", side.ranks)
        if skipping and skipping.fitted_with != side.sampling.loop_options():
            options = ", ".join(f"{name} {value}" for name, value in skipping.fitted_with.items())
            reasons[side.label] = (
                f"its skipped steps were fitted with {options or 'the defaults'}. Name it with --candidate "
                "to get the command that fits these."
            )
    kept = [side for side in sides if not reasons[side.label]]
    left = [side for side in sides if reasons[side.label]]
    if left and (named or left[0] is sides[0] or len(kept) < 2):
        raise InputError(f"{left[0].name} cannot be scored here: {reasons[left[0].label]}")
    notes = tuple(
        f"{side.name} was not scored, so this run cannot pass: {reasons[side.label]}" for side in left
    )
    notes += tuple(note for side in kept for note in side.notes)
    for note in notes:
        warn(note)
    return kept, {side.label: str(reasons[side.label]) for side in left}, notes
