"""Metrics and gates over files on disk. Imports neither TensorRT nor ModelOpt."""

from trtcmp._judge.candidate import judge_candidate
from trtcmp._judge.gates import Thresholds, control_gate, parse_require, thresholds, verdict
from trtcmp._judge.samples import Scoring, check_scoring
from trtcmp._judge.stats import timing

__all__ = [
    "Scoring",
    "Thresholds",
    "check_scoring",
    "control_gate",
    "judge_candidate",
    "parse_require",
    "thresholds",
    "timing",
    "verdict",
]
