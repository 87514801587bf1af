"""Traces a model that reorders its tokens by a mask, as in `cat([a[mask], b[other], a[~mask], b[~other]])`.

The shape of each selection depends on the mask's values, which a CUDA graph cannot capture. The shape of
the concatenation does not, so it is traced as a single gather.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _Selection(NamedTuple):
    """The operands of `rows[mask]`."""

    rows: Tensor
    mask: Tensor


class Selections(TorchFunctionMode):
    """Replaces such a concatenation with a gather. The trace then drops the selections as unused."""

    def __init__(self) -> None:
        self._selections: dict[Tensor, _Selection] = {}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        match getattr(function, "__name__", ""), args:
            case "__getitem__", (Tensor() as rows, Tensor(dtype=torch.bool, ndim=1) as mask):
                self._selections[result] = _Selection(rows, mask)
            case "zeros_like", (Tensor() as like,) if selection := self._selections.get(like):
                self._selections[result] = _Selection(function(selection.rows, **kwargs), selection.mask)
            case "cat", (list() | tuple() as tensors, *axis) if not (any(axis) or kwargs.get("dim")):
                selections = [self._selections[tensor] for tensor in tensors if tensor in self._selections]
                if len(selections) == len(tensors) and _are_complementary(selections):
                    return _gather(selections)
        return result


def _are_complementary(selections: Sequence[_Selection]) -> bool:
    """Tell whether each mask comes with its inverse, so that exactly half of all the rows are selected."""
    masks = [selection.mask for selection in selections]
    return sorted(mask.tolist() for mask in masks) == sorted((~mask).tolist() for mask in masks)


def _gather(selections: Sequence[_Selection]) -> Tensor:
    """Concatenate complementary selections, using only operations whose output shapes are fixed."""
    rows, masks = map(torch.cat, zip(*selections, strict=True))
    selected_so_far = masks.float().cumsum(0)
    positions = torch.arange(masks.shape[0] // 2).float()
    # The index of the nth selected row is the number of rows at which at most n have been selected.
    return rows[(selected_so_far <= positions[:, None]).int().sum(1)]
