"""Declares the stages of a build: each one's input, which is also its key in the store, and its result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from pydantic import Field, JsonValue

from trtcmp._bundle.manifest import (
    Calibration,
    Component,
    ComponentInfo,
    EagerSample,
    ExportConfig,
    Pieces,
    Split,
    Trial,
)
from trtcmp._bundle.model_ref import LoraMatch, ModelRef
from trtcmp._bundle.signature import Signature
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.inputs.prompt_fields import Prompt
from trtcmp._core.inputs.prompts import builtin_prompts
from trtcmp._util.files import digest, sha256, versions
from trtcmp._util.records import Record
from trtcmp._util.store import DAY_S, GIB, Stage

MODEL_PACKAGES = ("torch", "diffusers", "transformers")
GRAPH_PACKAGES = (*MODEL_PACKAGES, "onnx", "onnx-ir")

Prequantized = dict[str, dict[str, str]]  # what ModelOpt quantized: component -> module -> precision
ShapeRanges = dict[str, tuple[int, int]]  # the smallest and largest batch_size, height, width and num_frames


@dataclass(frozen=True)
class CalibrationConfig:
    """How the source model is loaded and sampled. A worker holds the model for one of these at a time."""

    source: ModelRef
    sampling: Sampling
    layout: ExportConfig
    calibration: Calibration
    offload: bool
    weight_streaming: bool
    prequantized: Prequantized | None

    @cached_property
    def key(self) -> str:
        """A digest of everything that the calibration's result depends on."""
        calibration, layout_fields = self.calibration, {"components", "ranges"}
        if calibration.device != "cpu":  # on a CPU the model runs in FP32, whatever the graphs' dtypes
            layout_fields |= {"precisions", "dtype"}
        return digest(
            self.source.digest,
            [
                sampling.model_dump() | {name: sha256(path) for name, path in sampling.files().items()}
                for sampling in (self.sampling, calibration.sampling)
            ],
            self.layout.model_dump(include=layout_fields),
            (calibration.prompts_digest, calibration.device, calibration.budget_bytes),
            versions(*MODEL_PACKAGES, "nvidia-modelopt"),
        )


class Pace(NamedTuple):
    """A guess at how fast this machine calibrates a model."""

    calls_per_batch: int
    call_s: float


class CalibrationResult(Record):
    """What calibration found. Its folder holds statistics, golden calls and some of the denoisers' inputs."""

    recorded: dict[str, ComponentInfo]
    served: ShapeRanges
    prompted: bool
    stock_sample: EagerSample | None = None
    public_calls: bool = False
    lora_matches: tuple[LoraMatch, ...] = ()


class ExportInput(Record):
    """Everything that an unquantized graph depends on."""

    model_digest: str
    component: str
    shapes: str  # a digest of the recorded call
    ranges: ShapeRanges
    dtype: str
    ranks: int  # that share the tokens
    tensor_ranks: int  # that will share the weights, if the tokens are split too
    swappable: bool
    cfg_parallel: bool
    variant: str  # each variant has files of its own, since a commit moves them out of the store
    versions: dict[str, str]


class QuantizeInput(Record):
    """Everything that a quantized graph depends on."""

    graph_key: str  # of the unquantized graph
    calibration_key: str
    precision: str
    # The recipe, without the fields that choose `layers`. A change that picks the same layers costs nothing.
    method: dict[str, JsonValue]
    layers: list[str]
    variant: str


class GraphInfo(Record):
    """What the manifest says of a graph that was exported or quantized."""

    signature: Signature
    split: Split | None = None
    pieces: Pieces | None = None
    macs: dict[str, int] = Field(default_factory=dict)
    parts: dict[str, "GraphInfo"] = Field(default_factory=dict)
    quantized: dict[str, str] = Field(default_factory=dict)
    corrections: dict[str, Trial] = Field(default_factory=dict)
    speedups: dict[str, Trial] = Field(default_factory=dict)


# Calibrations are kept in the user's cache, where other bundles of the same model find them.
CALIBRATE: Stage[str, CalibrationResult] = Stage(
    "calibration", CalibrationResult, max_bytes=16 * GIB, in_use_s=DAY_S
)
# The others are kept in the bundle's own store, which is emptied when the build is committed. Raise a
# revision when a rewrite of the graph or a correction changes, so that the next build makes the graph again.
EXPORT: Stage[ExportInput, GraphInfo] = Stage("export", GraphInfo, revision=6, max_bytes=math.inf)
QUANTIZE: Stage[QuantizeInput, GraphInfo] = Stage("quantize", GraphInfo, revision=3, max_bytes=math.inf)
# From the key of a finished graph, the number of ranks that share its weights, and VARIANT/COMPONENT.
SHARD: Stage[tuple[str, int, str], Component] = Stage("shard", Component, max_bytes=math.inf)
CHECK: Stage[str, dict[str, JsonValue]] = Stage("check", dict[str, JsonValue])  # from a graph's key


def golden_calls_file(calibration_folder: Path, component: str) -> Path:
    return calibration_folder / f"{component}.controls.safetensors"


def statistics_file(calibration_folder: Path, component: str) -> Path:
    return calibration_folder / f"{component}.statistics.safetensors"


def samples_of(calibration: Calibration) -> tuple[Sample, ...]:
    """Return the samples of the user's prompt file, or else those of the built-in prompts."""
    return calibration.samples or seeded(
        builtin_prompts("calibration"), calibration.size, calibration.first_seed
    )


def seeded(prompts: Sequence[Prompt], size: int, first_seed: int) -> tuple[Sample, ...]:
    """Repeat the prompts to make `size` samples. A prompt's own seed is used only the first time."""
    return tuple(
        Sample(
            index,
            first_seed + index if prompt.seed is None or index >= len(prompts) else prompt.seed,
            prompt.text,
            prompt.negative,
        )
        for index, prompt in zip(range(size), cycle(prompts))
    )
