"""Traces a denoiser for one rank of several, with its share of the tokens and Ulysses attention.

Every rank gets the unsharded inputs and its own rank number, so one graph serves them all. Before an
attention, an all-to-all trades a rank's tokens of every head for every token of its heads. A second one
trades them back. Where the ranks do not divide the heads, those are padded, or else each rank keeps its
queries and gathers all keys and values, whichever moves fewer bytes.

diffusers' `_cp_plan` says where tokens are split and gathered, and `_with_plan` applies it. `survey` runs
the denoiser to learn what that plan leaves out. `OneRank` is then the forward function to trace.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from trtcmp._bundle.signature import RANK
from trtcmp._core.exporter.workarounds import additive_mask
from trtcmp._core.graph.collectives import ALL_GATHER, ALL_TO_ALL, DOMAIN, OPERATOR, attributes
from trtcmp._core.pipelines.calls import Call
from trtcmp._core.pipelines.components import PipelineComponent, run_call
from trtcmp._core.pipelines.patching import wrapped
from trtcmp._core.pipelines.probing import Probe, Stop, shapes_only
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError

if TYPE_CHECKING:
    from diffusers.models._modeling_parallel import ContextParallelModelPlan
    from torch.onnx._internal.torchscript_exporter.jit_utils import GraphContext

# A place where tokens are split or gathered: a module's path, and an argument's name or an output's index.
# A sequence of tokens, such as the image's or the text's, is named by the first site that splits it.
Site = tuple[str, str | int]
SiteHook = Callable[[Site, Tensor, int], Tensor]  # takes the site, its tensor and the axis of the tokens
Forward = Callable[..., object]
_HEADS, _PADDED_HEADS, _KEYS = "heads", "padded heads", "keys and values"


def _plan(module: Module) -> "ContextParallelModelPlan":
    """Return diffusers' rules for splitting and gathering, by glob of module paths. Many models have none."""
    return getattr(module, "_cp_plan", None) or {}


def _with_plan(root: Module, forward: Forward, split: SiteHook, gather: SiteHook) -> Forward:
    """Wrap `forward` so that it calls `split` and `gather` wherever the plan of `root` says."""

    def apply_rule(site: Site, rule: Any, x: Any) -> object:
        """Split or gather a tensor. A list of rules applies to a list of tensors."""
        if isinstance(rule, list | tuple) and x is not None:
            items = enumerate(zip(rule, x, strict=True))
            return type(x)(apply_rule((site[0], f"{site[1]}.{index}"), *item) for index, item in items)
        if x is None or rule is None or rule.expected_dims not in (None, x.ndim):
            return x
        return (
            gather(site, x, rule.gather_dim)
            if hasattr(rule, "gather_dim")
            else split(site, x, rule.split_dim)
        )

    def call_module(
        path: str, module: Module, rules: Any, original: Forward, /, *args: object, **kwargs: object
    ) -> object:
        """Call a module. Rules with a name apply to its arguments, and the others to its outputs."""
        if not isinstance(rules, dict):
            rules = dict(enumerate(rules if isinstance(rules, list | tuple) else [rules]))
        positional = zip(list(inspect.signature(type(module).forward).parameters)[1:], args, strict=False)
        result = original(
            *(apply_rule((path, name), rules.get(name), x) for name, x in positional),
            **{name: apply_rule((path, name), rules.get(name), x) for name, x in kwargs.items()},
        )
        if not any(isinstance(key, int) for key in rules):
            return result
        if not isinstance(result, list | tuple):
            return apply_rule((path, 0), rules[0], result)
        return tuple(apply_rule((path, index), rules.get(index), x) for index, x in enumerate(result))

    def call_root(**arguments: object) -> object:
        with ExitStack() as stack:
            for glob, rules in _plan(root).items():
                for path, module in root.named_modules():
                    if path and path.count(".") == glob.count(".") and fnmatchcase(path, glob):
                        stack.enter_context(
                            wrapped(module, "forward", partial(call_module, path, module, rules))
                        )
            return call_module("", root, _plan(root).get("", {}), forward, **arguments)

    return call_root


def _wrapped_attention(wrapper: Callable[..., Tensor]) -> AbstractContextManager[None]:
    return wrapped(functional, "scaled_dot_product_attention", wrapper)


@dataclass
class Survey:
    """What the plan does not say: which sites share a sequence, and which sequences each attention reads."""

    lengths: dict[Site, tuple[int, ...]]  # the token count at each split site, in each surveyed call
    sequences: dict[Site, Site]  # the sequence at each site, whether it splits or gathers
    # For each attention in the order of the calls, the sequences in its keys. It is empty for unsharded keys.
    keys: list[tuple[Site, ...]] = field(default_factory=list)
    # For each one, whether its query, key and value always have one shape, so that they can be sent as one.
    stackable: list[bool] = field(default_factory=list)


def survey(pipeline: Pipeline, component: PipelineComponent, calls: Sequence[Call]) -> Survey:
    """Run the denoiser on shapes only to see where its tokens go, and refuse it if they cannot be split.

    `calls` holds the call at the bundle's shape, and then any at the two ends of its shape range.
    """
    name, module = component.name, component.module(pipeline)
    if not _plan(module):
        raise InputError(
            f"--context-parallel needs diffusers' _cp_plan, and the {name}, a {type(module).__name__}, has "
            "none. If it uses guidance, --cfg-parallel can put it on two GPUs."
        )
    runs = [partial(run_call, pipeline, component, call) for call in calls]
    try:
        measured = [_measure_lengths(module, run) for run in runs]
        lengths = {site: tuple(by_site[site] for by_site in measured) for site in measured[0]}
        # Sites that have the same length in every call are taken to hold the same sequence.
        first_sites = {counts: site for site, counts in reversed(lengths.items())}
        result = Survey(lengths, {site: first_sites[counts] for site, counts in lengths.items()})
        _follow_tokens(name, module, runs[0], result)
    except (RuntimeError, ValueError, LookupError) as error:
        raise InputError(
            f"--context-parallel cannot split the {name} with these options, because its _cp_plan leaves out "
            "an input that has tokens, such as a ControlNet's residuals."
        ) from error
    return result


def _measure_lengths(module: Module, run: Callable[[Forward], object]) -> dict[Site, int]:
    """Count the tokens at each site that the plan splits."""
    lengths: dict[Site, int] = {}

    def measure(site: Site, x: Tensor, axis: int) -> Tensor:
        lengths[site] = x.shape[axis]
        return x

    with shapes_only():
        run(_with_plan(module, module, measure, lambda site, x, axis: x))
    return lengths


def _follow_tokens(name: str, module: Module, run: Callable[[Forward], object], result: Survey) -> None:
    """Add to `result` which sequences reach each attention and each site that gathers.

    Each sequence is resized to a length that nothing else has, and is then recognized by that length.
    """
    real_lengths = {length for lengths in result.lengths.values() for length in lengths}
    # Each is more than twice the last, so the length of a concatenation is unique too.
    unusual = (length for power in count() if (length := 211 * 2**power + 2 * power) not in real_lengths)
    lengths = dict(zip(dict.fromkeys(result.sequences.values()), unusual, strict=False))
    by_length: dict[int, tuple[Site, ...]] = {length: (sequence,) for sequence, length in lengths.items()}
    gather_count = sum(not isinstance(rules, dict) for rules in _plan(module).values())
    gathered: set[str] = set()

    def split(site: Site, x: Tensor, axis: int) -> Tensor:
        return x.index_select(axis, torch.zeros(lengths[result.sequences[site]], device=x.device).long())

    def gather(site: Site, x: Tensor, axis: int) -> Tensor:
        (result.sequences[site],) = by_length[x.shape[axis]]
        gathered.add(site[0])
        if len(gathered) == gather_count:
            raise Stop  # what follows the last gather expects the real lengths
        return x

    def cat(original: Callable[..., Tensor], tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        joined = original(tensors, dim)
        if all(x.shape[dim] in by_length for x in tensors):
            by_length[joined.shape[dim]] = tuple(site for x in tensors for site in by_length[x.shape[dim]])
        return joined

    def attention(
        original: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        **options: object,
    ) -> Tensor:
        result.keys.append(by_length.get(key.shape[-2], ()))
        result.stackable.append(query.shape == key.shape == value.shape)
        if result.keys[-1]:
            masked_by_query = options.get("is_causal") or (attn_mask is not None and attn_mask.shape[-2] > 1)
            if masked_by_query or query.shape[-2] not in by_length:
                raise InputError(
                    f"--context-parallel cannot split the {name}'s kind of attention. Its queries must be "
                    "split along with its keys, and any mask must be the same for every query."
                )
        return original(query, key, value, attn_mask, **options)

    with shapes_only(), wrapped(torch, "cat", cat), _wrapped_attention(attention), suppress(Stop):
        run(_with_plan(module, module, split, gather))


class _Collective(torch.autograd.Function):
    """Writes TensorRT's DistCollective node. In PyTorch it only returns a tensor of the right shape."""

    @staticmethod
    def forward(
        context: object, x: Tensor, operation: str, ranks: int, dtype: torch.dtype, ndim: int
    ) -> Tensor:
        return torch.cat([x] * ranks) if operation == ALL_GATHER else x.clone()

    @staticmethod
    def symbolic(
        g: "GraphContext", x: Any, operation: str, ranks: int, dtype: torch.dtype, ndim: int
    ) -> torch._C.Value:
        # The exporter reads an attribute's type from the suffix of its name.
        suffixed: dict[str, Any] = {
            f"{name}_{'s' if isinstance(value, str) else 'i'}": value
            for name, value in attributes(operation, ranks).items()
        }
        output_type = x.type().with_dtype(dtype).with_sizes([None] * ndim)
        return g.op(f"{DOMAIN}::{OPERATOR}", x, **suffixed).setType(output_type)


def with_rank(probe: Probe) -> Probe:
    """Add the rank number, which `OneRank` takes, to the inputs of the probed call."""
    return replace(probe, call=replace(probe.call, tensors=probe.call.tensors | {RANK: torch.tensor([0])}))


class OneRank:
    """The forward function of one rank, which takes its rank number as the argument RANK.

    It is for tracing and counting only: its collectives exchange nothing, so only its shapes are right.
    """

    def __init__(
        self, module: Module, forward: Forward, survey: Survey, ranks: int, tensor_ranks: int
    ) -> None:
        self._survey, self._ranks, self._tensor_ranks = survey, ranks, tensor_ranks
        self.exchanges: set[str] = set()  # what its attentions have exchanged, in words
        self._forward = _with_plan(module, forward, self._split, self._gather)
        self.sent_values = 0  # the number of elements that the last call sent to other ranks

    def __call__(self, **arguments: Any) -> object:
        self._rank, self.sent_values = arguments.pop(RANK).long(), 0
        self._attentions = zip(self._survey.keys, self._survey.stackable, strict=True)
        # The unsharded length of each sequence. The exporter traces these, so they follow the inputs' shapes.
        self._lengths: dict[Site, int] = {}
        with _wrapped_attention(self._attention):
            return self._forward(**arguments)

    def _shard_length(self, length: int) -> int:
        return (length + self._ranks - 1) // self._ranks

    def _split(self, site: Site, x: Tensor, axis: int) -> Tensor:
        """Take this rank's tokens. Padding repeats the last token, to stay in the activation range."""
        length = self._lengths.setdefault(self._survey.sequences[site], x.shape[axis])
        offsets = torch.arange(self._shard_length(length), device=x.device)
        positions = offsets + self._rank * self._shard_length(length)
        return x.index_select(axis, torch.minimum(positions, torch.as_tensor(length - 1)))

    def _gather(self, site: Site, x: Tensor, axis: int) -> Tensor:
        """Join the tokens of all ranks, and drop the padding."""
        padded = self._collective(x.transpose(0, axis), ALL_GATHER)
        return padded[: self._lengths[self._survey.sequences[site]]].transpose(0, axis)

    def _collective(self, x: Tensor, operation: str) -> Tensor:
        # TensorRT sizes every all-gather by the plan's largest group, which may be that of the all-reduces.
        if operation == ALL_GATHER and self._tensor_ranks > 1:
            x, operation = torch.cat([x] * self._ranks), ALL_TO_ALL
        sent_to_each_rank = int(x.numel()) // (self._ranks if operation == ALL_TO_ALL else 1)
        self.sent_values += sent_to_each_rank * (self._ranks - 1)
        return _Collective.apply(x, operation, self._ranks, x.dtype, x.ndim)

    def _attention(
        self,
        original: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        **options: object,
    ) -> Tensor:
        """Attend to the keys of all ranks."""
        sequences, is_stackable = next(self._attentions)
        if not sequences:  # every rank already has all the keys
            return original(query, key, value, attn_mask, **options)
        heads = int(query.shape[1])
        exchange = self._cheapest_exchange(heads, int(key.shape[1]))
        self.exchanges.add(exchange)
        with_all_tokens = self._every_ranks_tokens if exchange == _KEYS else self._own_heads
        if attn_mask is not None:  # it has an entry for each key, so it is exchanged as the keys are
            by_head = additive_mask(attn_mask, query.dtype).expand(*query.shape[:2], 1, key.shape[2])
            attn_mask = with_all_tokens([by_head.transpose(2, 3)])[0].transpose(2, 3)
        surveyed = (self._survey.lengths[sequence] for sequence in sequences)
        if any(len({*lengths}) > 1 or lengths[0] % self._ranks for lengths in surveyed):  # it may be padded
            padding = additive_mask(~self._padding(sequences, query.device), query.dtype)
            attn_mask = padding if attn_mask is None else torch.minimum(attn_mask, padding)
        sent = [key, value] if exchange == _KEYS else [query, key, value]
        received = with_all_tokens(sent) if is_stackable else [with_all_tokens([x])[0] for x in sent]
        if exchange == _KEYS:
            return original(query, *received, attn_mask, **options)
        result = self._own_tokens(original(*received, attn_mask, **options))
        return result[:, :heads] if exchange == _PADDED_HEADS else result

    def _cheapest_exchange(self, heads: int, key_heads: int) -> str:
        """Compare the heads that a rank sends to each other rank, for its own tokens.

        --tensor-parallel later divides the heads that a rank gets, so it needs enough, and no padding.
        """
        traded, gathered, is_padded = 4 * self._shard_length(heads), 2 * key_heads, heads % self._ranks
        is_too_few = self._tensor_ranks > 1 and (is_padded or heads < self._ranks * self._tensor_ranks)
        if is_too_few or heads != key_heads or traded > gathered or (traded == gathered and is_padded):
            return _KEYS
        return _PADDED_HEADS if is_padded else _HEADS

    def _every_ranks_tokens(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Exchange each (batch, heads, tokens / ranks, size) for (batch, heads, tokens, size), at once."""
        gathered = self._collective(torch.stack([x.permute(2, 0, 1, 3) for x in tensors], 1), ALL_GATHER)
        return [x.permute(1, 2, 0, 3) for x in gathered.unbind(1)]

    def _own_heads(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Exchange each (batch, heads, tokens / ranks, size) for (batch, heads / ranks, tokens, size).

        The tokens are moved to the front for the exchange, so that they arrive already joined. The heads are
        dealt out in turn, so that --tensor-parallel can give each of its ranks a run of them.
        """
        if missing := -(heads := int(tensors[0].shape[1])) % self._ranks:
            tensors = [
                x.index_select(1, torch.arange(heads + missing, device=x.device) % heads) for x in tensors
            ]
        blocks = [x.transpose(1, 2).unflatten(2, (-1, self._ranks)).permute(3, 1, 0, 2, 4) for x in tensors]
        exchanged = self._collective(torch.stack(blocks, 2), ALL_TO_ALL).flatten(0, 1)
        return [x.permute(1, 2, 0, 3) for x in exchanged.unbind(1)]

    def _own_tokens(self, x: Tensor) -> Tensor:
        """Exchange (batch, heads / ranks, tokens, size) for (batch, heads, tokens / ranks, size)."""
        blocks = self._collective(x.permute(2, 0, 1, 3).unflatten(0, (self._ranks, -1)), ALL_TO_ALL)
        return blocks.permute(2, 1, 3, 0, 4).flatten(2, 3).transpose(1, 2)

    def _padding(self, sequences: Sequence[Site], device: torch.device) -> Tensor:
        """Flag the exchanged keys that are padding. They come rank by rank, each with all its sequences."""

        def is_padding(length: int) -> Tensor:
            positions = torch.arange(self._shard_length(length) * self._ranks, device=device)
            return (positions >= length).reshape(self._ranks, -1)

        return torch.cat([is_padding(self._lengths[site]) for site in sequences], 1).reshape(1, 1, 1, -1)
