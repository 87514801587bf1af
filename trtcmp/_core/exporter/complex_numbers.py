"""Tracing complex numbers, which ONNX lacks, as pairs of real tensors. Rotary embeddings use them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# What treats the real and the imaginary part alike, and apart.
_BY_PART = """__getitem__ __setitem__ cat chunk clone concat contiguous cpu detach empty expand flatten flip
    gather index_select movedim narrow new_zeros pad_sequence permute repeat repeat_interleave reshape select
    split split_with_sizes squeeze stack tile to transpose unbind unflatten unsqueeze view zeros""".split()  # noqa: SIM905


@dataclass(frozen=True, eq=False)
class _Pair:
    real: Any
    imag: Any

    @property
    def dtype(self) -> torch.dtype:
        return self.real.dtype.to_complex()

    def __getattr__(self, name: str) -> Any:
        if name in ("device", "dim", "ndim", "numel", "shape", "size"):
            return getattr(self.real, name)
        if not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return partial(self._method, name)

    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        def method(part: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return getattr(part, name)(*args, **kwargs)

        method.__name__ = name
        return handle_torch_function(method, [self], self, *args, **kwargs)  # type: ignore[arg-type]

    __getitem__, __setitem__ = partialmethod(_method, "__getitem__"), partialmethod(_method, "__setitem__")
    __mul__ = __rmul__ = partialmethod(_method, "mul")
    __add__ = __radd__ = partialmethod(_method, "add")

    def __len__(self) -> int:
        return len(self.real)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """PyTorch's functions take it for having this method. The mode answers them first."""
        return NotImplemented


def _polar(length: Any, angle: Any) -> _Pair:
    return _Pair(length * angle.cos(), length * angle.sin())


def _parts(x: Any) -> tuple[Any, Any]:
    return (x.real, x.imag) if isinstance(x, _Pair) else (x, 0)


def _multiply(left: Any, right: Any) -> _Pair:
    (a, b), (c, d) = _parts(left), _parts(right)
    return _Pair(a * c - b * d, a * d + b * c)


_MAKERS: dict[str, Callable[..., _Pair]] = {
    "polar": _polar,
    "complex": _Pair,
    "view_as_complex": lambda x: _Pair(*x.unbind(-1)),
}
_RULES: dict[str, Callable[..., Any]] = _MAKERS | {
    "view_as_real": lambda z: torch.stack([z.real, z.imag], dim=-1),
    "mul": _multiply,
    "add": lambda left, right: _Pair(*(a + b for a, b in zip(_parts(left), _parts(right), strict=True))),
    "conj": lambda z: _Pair(z.real, -z.imag),
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
}
_ALIASES = {"__mul__": "mul", "__rmul__": "mul", "__add__": "add", "__radd__": "add"}


def _compute(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if rule := _RULES.get(_ALIASES.get(name, name)):
        return rule(*args, **kwargs)
    floats = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if name not in _BY_PART or any(each.is_floating_point() for each in floats):
        raise RuntimeError(f"ONNX has no complex numbers, and trtcmp cannot write this {name} without them.")

    def on(part: str) -> Any:
        given = tree_map_only(_Pair, lambda pair: getattr(pair, part), (args, kwargs))
        own, named = tree_map_only(torch.dtype, torch.dtype.to_real, given)
        return function(*own, **named)

    return tree_map(_Pair, on("real"), on("imag"))


def _is_complex(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    return isinstance(value, _Pair | complex) or (isinstance(dtype, torch.dtype) and dtype.is_complex)


class RealPairs(TorchFunctionMode):
    """Within it, complex tensors are made and read as pairs."""

    def __init__(self) -> None:
        self._tables: dict[torch.Tensor, _Pair] = {}
        self._unknown: set[Any] = set()  # made by an operation such as an FFT, which the exporter will refuse

    def _as_pair(self, value: Any) -> Any:
        """A tensor that is complex already was made before the trace, so it becomes two constants."""
        if not isinstance(value, torch.Tensor) or not value.is_complex():
            return _Pair(value.real, value.imag) if isinstance(value, complex) else value
        if value not in self._tables:
            array = value.numpy(force=True)
            self._tables[value] = _Pair(*(torch.from_numpy(part.copy()) for part in (array.real, array.imag)))
        return self._tables[value]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        given = [*filter(_is_complex, tree_leaves((args, kwargs)))]
        if not (given or name in _MAKERS) or any(each in self._unknown for each in given):
            result = function(*args, **kwargs)
            self._unknown.update(filter(_is_complex, tree_leaves(result)))
            return result
        args, kwargs = tree_map(self._as_pair, (args, kwargs))
        if name == "__get__":  # of a property, such as a table's shape
            return getattr(args[0], function.__self__.__name__)
        if name in ("dim", "numel", "size", "__len__"):
            return function(args[0].real, *args[1:])
        return _compute(name, function, args, kwargs)
