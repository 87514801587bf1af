"""Reading a denoiser's `_cp_plan`, which says where diffusers would split its tokens and gather them."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from typing import Any

import torch
from torch.nn import functional

from trtcmp._core.errors import InputError
from trtcmp._pipelines.calls import Call
from trtcmp._pipelines.parts import Part, run_call
from trtcmp._pipelines.patching import wrapped
from trtcmp._pipelines.probing import Stop
from trtcmp._pipelines.shapes_only import shapes_only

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


def survey(pipeline: Any, part: Part, served: Sequence[Call], ranks: int) -> Survey:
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
