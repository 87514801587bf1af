"""From the config of `tune` to its result. Bad options are refused before torch is imported."""

from typing import TYPE_CHECKING

from trtcmp._config.commands import TuneConfig
from trtcmp._leaves.tuning.request import TuneRequest

if TYPE_CHECKING:
    from trtcmp._leaves.tuning.report import Tuning
    from trtcmp._leaves.tuning.step_report import SkipTuning


def start_tuning(config: TuneConfig) -> "Tuning | SkipTuning":
    request = TuneRequest(config)
    if request.skipping:
        from trtcmp._leaves.tuning.step_search import run_skipping

        return run_skipping(request)
    from trtcmp._leaves.tuning.layer_search import run_tuning

    return run_tuning(request)
