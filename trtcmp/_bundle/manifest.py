"""Defines manifest.json. Paths are relative to the bundle, and dtypes have torch's names, such as float16."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from trtcmp._bundle.model_ref import ModelRef
from trtcmp._bundle.signature import Foreign, Signature
from trtcmp._config.sampling import LOOP_ARGUMENTS, MAX_SIDE, Sample, Sampling
from trtcmp._util.files import digest
from trtcmp._util.records import Record

FORMAT_VERSION = 2
REFERENCE = "reference"
VARIANT_NAME = r"[a-z0-9][a-z0-9_.+-]{0,63}"
PIPELINE_FOLDER = "source"
WITHHELD = "(withheld)"  # in a pack, in place of one of the builder's paths or file names
MAIN_DENOISERS = ("unet", "transformer", "transformer_2", "denoiser")  # a ControlNet is the other kind
FIRST_FRAME = "first"  # the part of a video decoder that takes one frame, with none before it

_Pixels = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class CompiledWith(Record):
    """Everything that a plan depends on, beside its graph."""

    target: str
    compiler: Literal["tensorrt", "tensorrt_rtx"]
    compiler_version: str
    optimization_level: int
    weight_streaming: bool = False
    version_compatible: bool = False  # it holds its own runtime, which later releases of TensorRT can load
    hardware_compatible: Literal["same", "ampere-plus"] | None = None
    oldest_gpu: int | None = None  # if set, it runs on this compute capability and on later ones
    card: str | None = None  # if set, it runs on the GPU model of this name alone
    system: str | None = None  # the operating system that compiled it, such as "linux"; None if unknown
    architecture: str | None = None  # that machine's CPU, such as "x86_64"


class Plan(CompiledWith):
    """A compiled graph."""

    path: str
    key: str
    listing: str | None = None  # the file that lists its kernels

    def paths(self) -> list[str]:
        return [self.path, *filter(None, [self.listing])]


class Trial(Record):
    """The test of a correction or a speed-up. An error is the RMS of the mean along held-out trajectories."""

    kept: bool
    error_before: float
    error_after: float


class Split(Record):
    """A graph that several ranks run together. Its figures are for one call at the bundle's own sampling."""

    ranks: int  # in all
    tensor_ranks: int = (
        1  # how many neighbouring ranks share the weights. The tokens are split among such sets.
    )
    attention_exchange: str | None = None  # if the tokens are split: what the ranks trade for an attention
    exchanged_bytes: int  # what all ranks together send in the graph's collectives
    input_bytes: int  # the size of each rank's inputs


class WeightSlice(Record):
    """The part of a weight that one rank holds."""

    axis: int
    ranges: tuple[tuple[int, int], ...]


def rank_name(rank: int) -> str:
    """Name the part of a component that holds one rank's share of the weights."""
    return f"rank{rank}"


class Pieces(Record):
    """How the graph of a VAE's decoder is used if it takes one frame or tile at a time."""

    whole: Signature  # the call of the VAE's `decode`, which runs the graph on each piece
    settings: dict[str, JsonValue]  # the VAE's attributes that decide how it cuts its input
    calls: float  # in one `decode` at the bundle's own sampling. A smaller tile counts for less than one.


class Component(Record):
    """One graph of one variant. A variant shares the reference's files for what it leaves alone."""

    onnx: str
    data: str  # the file of the graph's weights
    plan: str | None = None  # the path of the one of `plans` that was compiled or asked for last
    plans: tuple[Plan, ...] = ()
    key: str  # a digest of everything that the graph was made from
    dtype: str
    precision: str | None = None  # None where nothing is quantized
    signature: Signature
    scales: str | None = None
    quantized: dict[str, str] = Field(default_factory=dict)  # layer or attention -> precision
    corrections: dict[str, Trial] = Field(default_factory=dict)
    speedups: dict[str, Trial] = Field(default_factory=dict)
    checks: dict[str, JsonValue] = Field(default_factory=dict)  # what the export checks measured
    split: Split | None = None
    pieces: Pieces | None = None
    # The multiply-adds of each layer in one call of this graph, if they are not those that were recorded.
    macs: dict[str, int] = Field(default_factory=dict)
    # The component's other graphs, such as a video decoder's for the first frame, in COMPONENT.PART.onnx.
    parts: dict[str, "Component"] = Field(default_factory=dict)
    foreign: Foreign | None = None
    # With --tensor-parallel this graph is the first rank's, and its parts are the other ranks'. They were cut
    # from `whole`, which has no plan. `slices` are kept for --swap-lora, by initializer.
    whole: "Component | None" = None
    slices: dict[str, WeightSlice] = Field(default_factory=dict)

    @property
    def with_all_weights(self) -> "Component":
        return self.whole or self

    def on_rank(self, rank: int) -> "Component":
        """Return the graph that a rank of its team runs."""
        return self.parts.get(rank_name(rank), self)

    @property
    def graphs_of_one_rank(self) -> list["Component"]:
        return self.graphs if self.pieces else [self]

    @property
    def has_graph(self) -> bool:
        """Whether the files `onnx` and `data` exist, as they do unless another tool's plan was given."""
        return not (self.foreign and self.foreign.is_plan)

    @property
    def graphs(self) -> list["Component"]:
        return [self, *self.parts.values()]

    def map_graphs(self, change: Callable[["Component"], "Component"]) -> "Component":
        """Apply a change to this graph and to each of its parts."""
        return change(self).with_(parts={name: change(part) for name, part in self.parts.items()})

    @property
    def call_signature(self) -> Signature:
        """The call that the pipeline makes, where that is not the graph's or the plan's own signature."""
        if self.foreign and self.foreign.is_plan:
            return self.foreign.call
        return self.pieces.whole if self.pieces else self.signature

    @property
    def ranks(self) -> int:
        return self.split.ranks if self.split else 1

    @property
    def tensor_ranks(self) -> int:
        return self.split.tensor_ranks if self.split else 1

    @property
    def unshared(self) -> bool:
        """Whether this graph is the variant's alone, and not shared with the reference."""
        return bool(self.precision or self.split or self.foreign)

    @property
    def current_plan(self) -> Plan | None:
        return next((plan for plan in self.plans if plan.path == self.plan), None)

    def paths(self) -> list[str]:
        return [*self.graph_paths(), *self.plan_paths()]

    def graph_paths(self) -> list[str]:
        graphs = [*self.graphs, self.with_all_weights] if self.has_graph else []
        paths = (path for graph in graphs for path in (graph.onnx, graph.data, graph.scales) if path)
        return list(dict.fromkeys(paths))

    def weight_paths(self) -> list[str]:
        """Return the files that a plan needs beside itself, because it takes its weights as inputs."""
        graphs = filter(None, [self, self.whole]) if self.signature.weights else ()
        return [path for graph in graphs for path in (graph.onnx, graph.data)]

    def plan_paths(self) -> list[str]:
        return [path for graph in self.graphs for plan in graph.plans for path in plan.paths()]


class PromptFile(Record):
    """A file of calibration prompts, so that a later build does not need it."""

    name: str
    count: int  # how many prompts it had
    rows: tuple[tuple[str, str | None, int | None], ...]  # the first prompts, each with its negative and seed


class CalibrationOptions(Record):
    """The --calibration-* options as they were given, for a rebuild to keep. None stands for the default."""

    prompts: PromptFile | None = None
    size: int | None = None
    seed: int | None = None
    height: int | None = None
    width: int | None = None
    steps: int | None = None
    budget: float = 4.0


class RecipeOptions(Record):
    """--recipe and --ignored-layers as they were given, for a rebuild to keep."""

    recipe: dict[str, JsonValue] | None = None  # None for the default one
    ignored_layers: tuple[str, ...] = ()


class Calibration(Record):
    """The samples on which activation ranges were gathered."""

    prompts: str | None  # "built-in" or a file's name; None for a model that takes none
    prompts_digest: str
    size: int
    first_seed: int
    samples: tuple[Sample, ...] = ()  # those of a file, so that `tune` can calibrate on them again
    budget_gib: float = 4.0  # the disk that the kept denoiser calls may take
    sampling: Sampling
    device: str
    options: CalibrationOptions | None = None  # None in a bundle of format 1

    @property
    def budget_bytes(self) -> int:
        return int(self.budget_gib * 2**30)


class Skipping(Record):
    """How a variant runs its engines, or its parent's, at only some of the steps."""

    path: str  # the file of its skip schedule
    steps: int
    computed_steps: int
    control_steps: int  # the num_inference_steps of equal-cost sampling
    fitted_with: dict[str, JsonValue]  # Sampling.loop_options
    tuned_with: dict[str, JsonValue]  # the other options of `tune`, so that a build can fit it again
    engines_key: str | None = None  # the variant's key when it was fitted; None stands for its `parent_key`


class Derivation(Record):
    """What a variant changes in its parent's recipe and split. It is applied anew if the parent changes."""

    ignored_layers: tuple[str, ...] = ()  # these three add to the recipe's fields of the same names
    unquantized_layers: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    fp8_layers: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    ranks: int | None = None  # of --context-parallel. None keeps the parent's, here and in the next.
    tensor_ranks: int | None = None


class Variant(Record):
    """One version of the model's engines. All but the reference are derived from a parent."""

    precision: str
    recipe: dict[str, JsonValue] | None = None
    recipe_options: RecipeOptions | None = None  # None if `build` did not make it from the reference
    calibration: Calibration | None = None
    components: dict[str, Component]
    parent: str | None = None  # a pack may leave that variant out
    parent_key: str | None = None  # the parent's key when this variant was derived
    derivation: Derivation | None = None  # None where the parent is the reference, or only steps are skipped
    skipping: Skipping | None = None

    @property
    def key(self) -> str:
        """A key that changes whenever one of its graphs does."""
        return variant_key({name: component.key for name, component in self.components.items()})

    @property
    def graphs(self) -> list[Component]:
        """Its components, each followed by its parts."""
        return [graph for component in self.components.values() for graph in component.graphs]

    @property
    def graphs_of_one_rank(self) -> list[Component]:
        """Those that are on the first rank's GPU together."""
        return [graph for component in self.components.values() for graph in component.graphs_of_one_rank]

    def map_graphs(self, change: Callable[[Component], Component]) -> Self:
        return self.with_(components={name: c.map_graphs(change) for name, c in self.components.items()})

    @property
    def is_foreign(self) -> bool:
        """Whether it runs a graph or a plan that another tool built."""
        return any(component.foreign for component in self.components.values())

    @property
    def has_stale_schedule(self) -> bool:
        """Whether its skip schedule was fitted to other engines than those that it now runs."""
        return self.skipping is not None and (self.skipping.engines_key or self.parent_key) != self.key

    def borrows_engines(self, name: str) -> bool:
        """Return whether it only skips steps, with its parent's engines. `name` is its own."""
        has_graphs = any(component.onnx.startswith(f"{name}/") for component in self.components.values())
        return self.skipping is not None and not has_graphs

    @property
    def ranks(self) -> int:
        """How many processes run each call of its denoiser."""
        return max(component.ranks for component in self.components.values())

    @property
    def tensor_ranks(self) -> int:
        """Over how many of those its weights are split."""
        return max(component.tensor_ranks for component in self.components.values())

    @property
    def context_ranks(self) -> int:
        """Over how many of those a sample's tokens are split."""
        return self.ranks // self.tensor_ranks

    def stored_recipe_options(self) -> RecipeOptions:
        """Return the options that gave this variant its recipe, or else ones that give the same recipe."""
        if self.recipe_options or not self.recipe:
            return self.recipe_options or RecipeOptions()
        ignored = self.recipe.get("ignored_layers", ())
        return RecipeOptions.parse(
            {"recipe": self.recipe | {"ignored_layers": []}, "ignored_layers": ignored}, "The bundle's recipe"
        )

    def refit_options(self, name: str) -> dict[str, object]:
        """Return the options of `tune` that fit this variant's skip schedule again."""
        assert self.skipping is not None
        sampling = dict(self.skipping.fitted_with)
        sampling["pipeline_args"] = {key: sampling.pop(key) for key in LOOP_ARGUMENTS if key in sampling}
        tuning = {key: value for key, value in self.skipping.tuned_with.items() if value != WITHHELD}
        engines = self.parent if self.borrows_engines(name) else name
        return {"variant": engines, "name": name, **sampling, **tuning}

    def own_components(self) -> dict[str, Component]:
        """Return the graphs that it does not share with the reference."""
        return {name: component for name, component in self.components.items() if component.unshared}

    def own_plans(self) -> list[Plan]:
        return [plan for component in self.own_components().values() for plan in component.plans]


def variant_key(component_keys: Mapping[str, str]) -> str:
    """Return a key that changes whenever one of a variant's graphs does."""
    return digest(component_keys)


class Layer(Record):
    """A Conv, Linear or attention of the source model, as it ran in one call."""

    kind: Literal["conv", "linear", "attention"]
    macs: int
    weight_shape: tuple[int, ...] = ()
    groups: int = 1
    head_size: int | None = None


class ComponentInfo(Record):
    """What running the source model showed of one component."""

    key: str
    role: Literal["denoiser", "text_encoder", "vae_decoder"]
    dtype: str  # the 16-bit type that the model is meant to run in
    skip_list: tuple[str, ...]  # the layers that its family leaves unquantized
    overflows: dict[str, float] = Field(default_factory=dict)  # module -> largest magnitude seen
    parameters: int
    shapes: str  # digest of the recorded call's shapes and constants
    layers: dict[str, Layer]
    # The file of its golden calls, with tensors named "<i>/input/<name>" and "<i>/output/<name>".
    controls: str
    control_calls: tuple[int, ...]  # which of the component's calls in one sample they are

    @property
    def calls_per_sample(self) -> int:
        return max(self.control_calls, default=0) + 1  # the last call is always a golden one

    def layers_of(self, component: Component) -> dict[str, Layer]:
        """Return the layers with the multiply-adds that one call of this graph, on one rank, spends."""
        macs = component.macs or {name: layer.macs for name, layer in self.layers.items()}
        return {name: layer.with_(macs=macs[name]) for name, layer in self.layers.items() if name in macs}


class EagerSample(Record):
    """A sample that eager PyTorch made. Its frames are stored with the first component's golden calls."""

    sample: Sample
    num_inference_steps: int | None
    inputs: dict[str, str]  # the hashes of the sampling's images


class File(Record):
    """What one of the bundle's files must hold."""

    sha256: str
    bytes: int


class ExportConfig(Record):
    """Which graphs a bundle has, and their types and shapes."""

    components: tuple[str, ...] = ()  # those that get engines beside the denoisers, or "all"
    precisions: dict[str, str] = Field(default_factory=dict)  # for single components, such as fp32 or int8
    dtype: str | None = None  # the denoisers' dtype, or None for the model's own
    ranges: dict[str, tuple[int, int]] = Field(default_factory=dict)  # the shape ranges that were asked for
    swap_lora: bool = False
    cfg_parallel: bool = False  # where guidance is batched, the denoisers also serve one branch alone


class Packed(Record):
    """What `trtcmp pack` put into a copy of a bundle, and what it left out."""

    copied: bool = False  # set in every pack, even one that adds nothing and leaves nothing out
    slim: bool = False  # it has plans, but no graphs or scales
    pipeline: tuple[str, ...] = ()  # the files in PIPELINE_FOLDER: all but the weights that engines replace
    inputs: dict[str, str] = Field(default_factory=dict)  # field of Sampling -> the copy of its file
    withheld_pictures: dict[str, tuple[_Pixels, _Pixels]] = Field(
        default_factory=dict
    )  # the width and height
    withheld_calls: bool = False  # it lacks the files of `ComponentInfo.controls`


class Failure(Record):
    """A tuning whose target a variant missed, or the last gated comparison of it, which it failed."""

    variant_key: str  # the variant's key at that time, since a rebuilt variant has not failed yet
    reason: str  # one whole sentence, with no path or prompt of the user's
    command: Literal["tune", "compare"] = "tune"  # the one that recorded it


class Manifest(Record):
    """Everything that is known about a bundle."""

    format_version: int = FORMAT_VERSION
    source: ModelRef
    sampling: Sampling
    layout: ExportConfig = ExportConfig()
    # The engines' shape ranges, as (least, most), for each of batch_size, height, width and num_frames.
    served: dict[str, tuple[int, int]]
    prompted: bool  # whether the model takes prompts
    recorded: dict[str, ComponentInfo]
    variants: dict[str, Variant]
    files: dict[str, File]
    versions: dict[str, str]
    packed: Packed = Packed()
    calibration: Calibration | None = None  # the one that `recorded` comes from. A variant may have another.
    stock_sample: EagerSample | None = None
    public_calls: bool = False  # the stored calls come from no prompt, image or sampler of the user's
    failures: dict[str, Failure] = Field(default_factory=dict)  # by variant
    default_variant: str | None = None  # the one that `tune` found, which is used when none is named

    @field_validator("source")
    @classmethod
    def _without_permissions(cls, source: ModelRef) -> ModelRef:
        """Clear the permissions, since only the user who runs a bundle can give them."""
        return source.with_(allow_pickle=False, trust_remote_code=False)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if REFERENCE not in self.variants:
            raise ValueError("it has no reference")
        well_named = all(map(str.isidentifier, self.recorded))
        for name, variant in self.variants.items():
            if not re.fullmatch(VARIANT_NAME, name):
                raise ValueError(f"{name!r} cannot name a variant")
            if variant.components.keys() != self.recorded.keys() or not well_named:
                raise ValueError(f"{name} does not have the bundle's components")
            if (variant.parent is None) != (name == REFERENCE) or name in self.ancestors(name):
                raise ValueError(f"{name} does not descend from the reference")
        return self

    @property
    def is_pack(self) -> bool:
        return self.packed != Packed()

    def with_outcomes_of(self, earlier: "Manifest") -> Self:
        """Take over the failures and the default variant of an earlier manifest, for the variants here."""
        return self.with_(
            failures={name: failure for name, failure in earlier.failures.items() if name in self.variants},
            default_variant=earlier.default_variant if earlier.default_variant in self.variants else None,
        )

    def why_failed(self, name: str) -> str | None:
        """Return why a variant must not be used unless it is named, or None if nothing speaks against it."""
        failure = self.failures.get(name)
        return failure.reason if failure and failure.variant_key == self.variants[name].key else None

    def with_outcome(
        self, name: str, failure_reason: str | None, command: Literal["tune", "compare"] = "tune"
    ) -> Self:
        """Return the manifest with a variant's failure recorded, or cleared if there is no reason."""
        failures = {other: failure for other, failure in self.failures.items() if other != name}
        if failure_reason:
            failures[name] = Failure(
                variant_key=self.variants[name].key, reason=failure_reason, command=command
            )
        return self.with_(failures=failures)

    def ancestors(self, name: str) -> list[str]:
        """Return the names of a variant's parent, that variant's parent and so on.

        The list ends at the reference, or at a variant that a pack has left out.
        """
        names: list[str] = []
        while name in self.variants and (name := self.variants[name].parent or "") and name not in names:
            names.append(name)
        return names

    def paths(self) -> set[str]:
        """Return every file that the bundle needs."""
        paths = {*self.packed.pipeline, *self.packed.inputs.values()}
        if not self.packed.withheld_calls:
            paths.update(info.controls for info in self.recorded.values())
        for variant in self.variants.values():
            if variant.skipping:
                paths.add(variant.skipping.path)
            for component in variant.components.values():
                plans_only = self.packed.slim and not component.signature.weights
                paths.update(component.plan_paths() if plans_only else component.paths())
        return paths
