"""From the config of `tune` to its result. Bad options are refused before torch is imported."""

from typing import TYPE_CHECKING

from trtcmp._inputs.commands import TuneConfig
from trtcmp._tune.request import Request

if TYPE_CHECKING:
    from trtcmp._tune.report import Tuning
    from trtcmp._tune.skipping.report import SkipTuning


def start_tuning(config: TuneConfig) -> "Tuning | SkipTuning":
    request = Request(config)
    if request.skipping:
        from trtcmp._tune.skipping.search import run_skipping

        return run_skipping(request)
    from trtcmp._tune.tune import run_tuning

    return run_tuning(request)
