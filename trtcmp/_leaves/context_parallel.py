"""Tracing a denoiser for one rank of several: its share of the tokens, and Ulysses attention.

Each rank is given the whole inputs and its number, so one graph serves them all. An attention trades a
rank's tokens of every head for every token of its own heads, and trades back.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count
from typing import Any

import torch
from torch.nn import functional

from trtcmp._bundle.manifest import RANK
from trtcmp._core.exporter.workarounds import additive
from trtcmp._core.graph.collectives import ALL_GATHER, ALL_TO_ALL, DOMAIN, OPERATOR, attributes
from trtcmp._core.pipelines.calls import Call
from trtcmp._core.pipelines.components import PipelineComponent, run_call
from trtcmp._core.pipelines.patching import wrapped
from trtcmp._core.pipelines.probing import Probe, Stop, shapes_only
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._util.errors import InputError

Site = tuple[str, str | int]  # a module, and one of its arguments or outputs
Tokens = tuple[Site, ...]  # the sequences that were joined, each by the first place at which it is split
Forward = Callable[..., Any]


@dataclass
class Survey:
    """What the plan leaves unsaid: which sites share a sequence, and what each attention attends to."""

    sequences: dict[Site, Site] = field(default_factory=dict)
    lengths: dict[Site, tuple[int, ...]] = field(default_factory=dict)  # in each call that was surveyed
    keys: list[Tokens] = field(default_factory=list)  # of each attention in turn; none if they are whole
    gathered: dict[Site, Site] = field(default_factory=dict)


def survey(pipeline: Pipeline, part: PipelineComponent, served: Sequence[Call], ranks: int) -> Survey:
    """From the bundle's own call, and any at the ends of its ranges. Refuses what cannot be split."""
    name, module = part.name, part.module(pipeline)
    calls = [partial(run_call, pipeline, part, call) for call in served]
    if not getattr(module, "_cp_plan", None):
        raise InputError(
            f"--context-parallel needs diffusers' _cp_plan, and the {name}, a {type(module).__name__}, has "
            "none. If it uses guidance, --cfg-parallel can put it on two GPUs."
        )
    found = Survey()
    try:
        measured = [_lengths(module, call) for call in calls]
        found.lengths = {site: tuple(each[site] for each in measured) for site in measured[0]}
        firsts = {lengths: site for site, lengths in reversed(found.lengths.items())}
        found.sequences = {site: firsts[lengths] for site, lengths in found.lengths.items()}
        _follow_tokens(name, module, calls[0], ranks, found)
    except (RuntimeError, ValueError, LookupError) as error:
        raise InputError(
            f"--context-parallel cannot split the {name} with these options, since its _cp_plan leaves out "
            "some input that has tokens, as it does a ControlNet's residuals."
        ) from error
    return found


def _lengths(module: Any, call: Callable[[Forward], Any]) -> dict[Site, int]:
    lengths: dict[Site, int] = {}

    def measure(site: Site, x: Any, axis: int) -> Any:
        lengths[site] = x.shape[axis]
        return x

    with shapes_only():
        call(by_plan(module, module, measure, lambda site, x, axis: x))
    return lengths


def _follow_tokens(name: str, module: Any, call: Callable[[Forward], Any], ranks: int, found: Survey) -> None:
    """Give each sequence a length that nothing else has, and see where those lengths turn up."""
    taken = {size for each in found.lengths.values() for size in each}
    odd = (length for power in count() if (length := 211 * 2**power + 2 * power) not in taken)
    lengths = dict(zip(dict.fromkeys(found.sequences.values()), odd, strict=False))
    known: dict[int, Tokens] = {length: (site,) for site, length in lengths.items()}
    gathers = sum(not isinstance(rules, dict) for rules in module._cp_plan.values())

    def split(site: Site, x: Any, axis: int) -> Any:
        return x.index_select(axis, torch.zeros(lengths[found.sequences[site]], device=x.device).long())

    def gather(site: Site, x: Any, axis: int) -> Any:
        (found.gathered[site],) = known[x.shape[axis]]
        if len({module for module, _ in found.gathered}) == gathers:
            raise Stop
        return x

    def cat(original: Any, tensors: Any, dim: int = 0) -> Any:
        joined = original(tensors, dim)
        if all(each.shape[dim] in known for each in tensors):
            known[joined.shape[dim]] = tuple(chain(*(known[each.shape[dim]] for each in tensors)))
        return joined

    def attention(
        original: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any
    ) -> Any:
        found.keys.append(known.get(key.shape[-2], ()))
        if found.keys[-1]:
            if heads := next((each.shape[1] for each in (query, key) if each.shape[1] % ranks), None):
                fitting = [str(n) for n in range(2, heads + 1) if heads % n == 0]
                raise InputError(
                    f"--context-parallel {ranks} does not divide the {name}'s {heads} attention heads. "
                    f"These do: {', '.join(fitting) or 'none'}."
                )
            by_query = options.get("is_causal") or (attn_mask is not None and attn_mask.shape[-2] > 1)
            if by_query or query.shape[-2] not in known:
                raise InputError(f"--context-parallel cannot split the {name}'s kind of attention.")
        return original(query, key, value, attn_mask, **options)

    with shapes_only(), wrapped(torch, "cat", cat), attending(attention), suppress(Stop):
        call(by_plan(module, module, split, gather))


def attending(attention: Callable[..., Any]) -> Any:
    return wrapped(functional, "scaled_dot_product_attention", attention)


def by_plan(root: Any, forward: Forward, split: Callable[..., Any], gather: Callable[..., Any]) -> Forward:
    """`forward`, with `split(site, tensor, axis)` and `gather` called wherever the plan says."""

    def apply(site: Site, rule: Any, x: Any) -> Any:
        if isinstance(rule, list | tuple) and x is not None:
            items = enumerate(zip(rule, x, strict=True))
            return type(x)(apply((site[0], f"{site[1]}.{index}"), *item) for index, item in items)
        if x is None or rule is None or rule.expected_dims not in (None, x.ndim):
            return x
        return (
            gather(site, x, rule.gather_dim)
            if hasattr(rule, "gather_dim")
            else split(site, x, rule.split_dim)
        )

    def around(name: str, module: Any, rules: Any, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(rules, dict):
            rules = dict(enumerate(rules if isinstance(rules, list | tuple) else [rules]))
        positional = zip(list(inspect.signature(type(module).forward).parameters)[1:], args, strict=False)
        result = original(
            *(apply((name, key), rules.get(key), x) for key, x in positional),
            **{key: apply((name, key), rules.get(key), x) for key, x in kwargs.items()},
        )
        if not any(isinstance(key, int) for key in rules):
            return result
        if not isinstance(result, list | tuple):
            return apply((name, 0), rules[0], result)
        return tuple(apply((name, index), rules.get(index), item) for index, item in enumerate(result))

    def planned(**arguments: Any) -> Any:
        with _wrapped_modules(root, around):
            return around("", root, root._cp_plan.get("", {}), forward, **arguments)

    return planned


@contextmanager
def _wrapped_modules(root: Any, around: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for pattern, rules in root._cp_plan.items():
            for name, module in root.named_modules():
                parts, wanted = name.split("."), pattern.split(".")
                if (
                    name
                    and len(parts) == len(wanted)
                    and all(b in (a, "*") for a, b in zip(parts, wanted, strict=True))
                ):
                    stack.enter_context(wrapped(module, "forward", partial(around, name, module, rules)))
        yield


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, operation: str, ranks: int, dtype: Any, axes: int) -> Any:
        return torch.cat([x] * ranks) if operation == ALL_GATHER else x.clone()

    @staticmethod
    def symbolic(g: Any, x: Any, operation: str, ranks: int, dtype: Any, axes: int) -> Any:
        given = attributes(operation, ranks).items()
        typed = {f"{name}_{'s' if isinstance(value, str) else 'i'}": value for name, value in given}
        kind = x.type().with_dtype(dtype).with_sizes([None] * axes)
        return g.op(f"{DOMAIN}::{OPERATOR}", x, **typed).setType(kind)


def with_rank(probe: Probe) -> Probe:
    return replace(probe, call=replace(probe.call, tensors=probe.call.tensors | {RANK: torch.tensor([0])}))


class OneRank:
    """The forward of one rank, which takes its number as RANK. Its collectives only give shapes."""

    def __init__(self, module: Any, forward: Forward, found: Survey, ranks: int) -> None:
        self._found, self._ranks = found, ranks
        self._forward = by_plan(module, forward, self._split, self._gather)
        self.sent_values = 0  # by the last call, to the other ranks

    def __call__(self, **arguments: Any) -> Any:
        self._rank, self._keys, self.sent_values = arguments.pop(RANK).long(), iter(self._found.keys), 0
        self._lengths: dict[Site, Any] = {}  # under the exporter they are traced, and so follow the inputs
        with attending(self._attention):
            return self._forward(**arguments)

    def _share(self, length: Any) -> Any:
        return (length + self._ranks - 1) // self._ranks

    def _split(self, site: Site, x: Any, axis: int) -> Any:
        """Padding repeats the last token, so it stays in the range that was calibrated."""
        length = self._lengths.setdefault(self._found.sequences[site], x.shape[axis])
        places = torch.arange(self._share(length), device=x.device) + self._rank * self._share(length)
        return x.index_select(axis, torch.minimum(places, torch.as_tensor(length - 1)))

    def _gather(self, site: Site, x: torch.Tensor, axis: int) -> torch.Tensor:
        whole = self._collective(x.transpose(0, axis), ALL_GATHER)
        return whole[: self._lengths[self._found.gathered[site]]].transpose(0, axis)

    def _collective(self, x: torch.Tensor, operation: str) -> torch.Tensor:
        block = int(x.numel()) // (self._ranks if operation == ALL_TO_ALL else 1)
        self.sent_values += block * (self._ranks - 1)
        return _Collective.apply(x, operation, self._ranks, x.dtype, x.ndim)

    def _own_heads(self, x: torch.Tensor) -> torch.Tensor:
        """Batch, heads, tokens, size. Tokens go first on the way, so that they arrive already joined."""
        blocks = x.transpose(1, 2).unflatten(2, (self._ranks, -1)).permute(2, 1, 0, 3, 4)
        return self._collective(blocks, ALL_TO_ALL).flatten(0, 1).permute(1, 2, 0, 3)

    def _own_tokens(self, x: torch.Tensor) -> torch.Tensor:
        blocks = self._collective(x.permute(2, 0, 1, 3).unflatten(0, (self._ranks, -1)), ALL_TO_ALL)
        return blocks.permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)

    def _attention(
        self, original: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any
    ) -> Any:
        if not (keys := next(self._keys)):
            return original(query, key, value, attn_mask, **options)
        if (mask := attn_mask) is not None:  # it goes the way of the keys
            by_head = additive(mask, query.dtype).expand(*query.shape[:2], 1, key.shape[2])
            mask = self._own_heads(by_head.transpose(2, 3)).transpose(2, 3)
        served = (self._found.lengths[site] for site in keys)
        if any(len({*lengths}) > 1 or lengths[0] % self._ranks for lengths in served):
            padding = additive(~self._padding(keys, query.device), query.dtype)
            mask = padding if mask is None else torch.minimum(mask, padding)
        return self._own_tokens(original(*map(self._own_heads, (query, key, value)), mask, **options))

    def _padding(self, keys: Tokens, device: torch.device) -> torch.Tensor:
        """Which of the exchanged keys are padding. They come rank by rank, each with all its sequences."""
        lengths = [self._lengths[site] for site in keys]
        places = (torch.arange(self._share(each) * self._ranks, device=device) for each in lengths)
        beyond = [(own >= each).reshape(self._ranks, -1) for own, each in zip(places, lengths, strict=True)]
        return torch.cat(beyond, 1).reshape(1, 1, 1, -1)
