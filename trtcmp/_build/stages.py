"""What the parent of a build, which holds no weights, and its child processes tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

from trtcmp._bundle.manifest import Calibration, ComponentInfo, ExportConfig, LoraMatch, ModelRef, StockSample
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.inputs.prompt_fields import Prompt
from trtcmp._core.inputs.prompts import builtin_prompts
from trtcmp._util.files import cache_dir, digest, sha256, versions
from trtcmp._util.records import Record

MODEL_PACKAGES = ("torch", "diffusers", "transformers")


@dataclass(frozen=True)
class CalibrationConfig:
    source: ModelRef
    sampling: Sampling
    layout: ExportConfig
    calibration: Calibration
    offload: bool
    weight_streaming: bool
    prequantized: dict[str, dict[str, str]] | None  # by ModelOpt: component -> module -> precision
    stand_in: str  # keeps the calibration of another model than `source` apart in the cache

    @cached_property
    def key(self) -> str:
        """Of the calibration."""
        calibration, on_gpu = self.calibration, self.calibration.device != "cpu"  # a CPU is in FP32
        return digest(
            "calibration",
            self.source.digest,
            [_by_content(each) for each in (self.sampling, calibration.sampling)],
            self.layout.model_dump(include={"components", "ranges", *["precisions", "dtype"] * on_gpu}),
            (calibration.prompts_digest, calibration.device, calibration.budget_bytes),
            versions(*MODEL_PACKAGES, "nvidia-modelopt"),
        )

    @property
    def cache(self) -> Path:
        return cache_dir("calibration") / f"{self.key}{self.stand_in}"


def samples_of(calibration: Calibration) -> tuple[Sample, ...]:
    return calibration.samples or seeded(
        builtin_prompts("calibration"), calibration.size, calibration.first_seed
    )


def seeded(prompts: Sequence[Prompt], size: int, first: int) -> tuple[Sample, ...]:
    """Prompts repeat to make up `size`. One's own seed counts only the first time."""
    return tuple(
        Sample(i, first + i if p.seed is None or i >= len(prompts) else p.seed, p.text, p.negative)
        for i, p in zip(range(size), cycle(prompts))
    )


def _by_content(sampling: Sampling) -> dict[str, Any]:
    unset = {name for name in ("ip_adapter_image", "ip_adapter_scale") if getattr(sampling, name) is None}
    fields = sampling.model_dump(exclude=unset)  # so that the keys of bundles from before those stand
    return fields | {name: sha256(path) for name, path in sampling.files().items()}


class CalibrationResult(Record):
    recorded: dict[str, ComponentInfo]
    served: dict[str, tuple[int, int]]
    prompted: bool
    lora_fits: tuple[LoraMatch, ...] = ()
    stock_sample: StockSample | None = None
    public_calls: bool = False


RECORDING = "recording.json"  # in a calibration's folder
