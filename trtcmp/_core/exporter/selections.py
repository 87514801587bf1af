"""Tracing a model that sorts its tokens by a mask, as `cat([a[mask], b[other], a[~mask], b[~other]])`.

Each piece has a shape that depends on values, which no captured graph can have. The whole has not.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode


class _Piece(NamedTuple):
    rows: torch.Tensor
    mask: torch.Tensor


class Selections(TorchFunctionMode):
    """Within it, such a concatenation is one gather. The trace then drops the pieces, which nothing reads."""

    def __init__(self) -> None:
        self._pieces: dict[torch.Tensor, _Piece] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        match name, args:
            case "__getitem__", (torch.Tensor() as rows, torch.Tensor(dtype=torch.bool, ndim=1) as mask):
                self._pieces[result] = _Piece(rows, mask)
            case "zeros_like", (torch.Tensor() as like,) if piece := self._pieces.get(like):
                self._pieces[result] = _Piece(function(piece.rows, **kwargs or {}), piece.mask)
            case "cat", (list() | tuple() as parts, *axis) if not (any(axis) or (kwargs or {}).get("dim")):
                pieces = [self._pieces[part] for part in parts if part in self._pieces]
                if len(pieces) == len(parts) and _in_opposite_pairs([piece.mask for piece in pieces]):
                    return _gathered(pieces)
        return result


def _in_opposite_pairs(masks: Sequence[torch.Tensor]) -> bool:
    """Then half of all the rows are taken, whatever the masks hold."""
    return sorted(mask.tolist() for mask in masks) == sorted((~mask).tolist() for mask in masks)


def _gathered(pieces: Sequence[_Piece]) -> torch.Tensor:
    rows, masks = map(torch.cat, zip(*pieces, strict=True))
    taken, places = masks.float().cumsum(0), torch.arange(masks.shape[0] // 2).float()
    return rows[(taken <= places[:, None]).int().sum(1)]
