"""Traces complex tensors as pairs of real ones. Rotary embeddings use complex numbers, and ONNX has none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# The functions that can be applied to the real part and to the imaginary part separately.
_SEPARABLE = """__getitem__ __setitem__ cat chunk clone concat contiguous cpu detach empty expand flatten flip
    gather index_select movedim narrow new_zeros pad_sequence permute repeat repeat_interleave reshape select
    split split_with_sizes squeeze stack tile to transpose unbind unflatten unsqueeze view zeros""".split()  # noqa: SIM905


@dataclass(frozen=True, eq=False)
class _Pair:
    """Stands in for a complex tensor, and sends calls of its methods to `RealPairs`."""

    # Both are tensors, or floats if the pair stands in for a Python complex number.
    real: Any
    imag: Any

    @property
    def dtype(self) -> torch.dtype:
        return self.real.dtype.to_complex()

    def __getattr__(self, name: str) -> object:
        if name in ("device", "dim", "ndim", "numel", "shape", "size"):
            return getattr(self.real, name)
        if not hasattr(Tensor, name):
            raise AttributeError(name)
        return partial(self._call_method, name)

    def _call_method(self, name: str, *args: object, **kwargs: object) -> object:
        def method(tensor: Tensor, *args: object, **kwargs: object) -> object:
            return getattr(tensor, name)(*args, **kwargs)

        method.__name__ = name
        return handle_torch_function(method, [self], self, *args, **kwargs)  # type: ignore[arg-type]

    __getitem__ = partialmethod(_call_method, "__getitem__")
    __setitem__ = partialmethod(_call_method, "__setitem__")
    __mul__ = __rmul__ = partialmethod(_call_method, "mul")
    __add__ = __radd__ = partialmethod(_call_method, "add")

    def __len__(self) -> int:
        return len(self.real)

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> object:
        """Make PyTorch's functions accept a pair. `RealPairs` answers each call before it gets here."""
        return NotImplemented


def _polar(magnitude: Tensor, angle: Tensor) -> _Pair:
    return _Pair(magnitude * angle.cos(), magnitude * angle.sin())


def _as_complex(x: _Pair | Tensor | float) -> _Pair:
    return x if isinstance(x, _Pair) else _Pair(x, 0)


def _add(left: _Pair | Tensor | float, right: _Pair | Tensor | float) -> _Pair:
    a, b = _as_complex(left), _as_complex(right)
    return _Pair(a.real + b.real, a.imag + b.imag)


def _multiply(left: _Pair | Tensor | float, right: _Pair | Tensor | float) -> _Pair:
    a, b = _as_complex(left), _as_complex(right)
    return _Pair(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


# PyTorch's functions by name: those that make a complex tensor from real ones, and then all that have a rule.
_CONSTRUCTORS: dict[str, Callable[..., _Pair]] = {
    "polar": _polar,
    "complex": _Pair,
    "view_as_complex": lambda x: _Pair(*x.unbind(-1)),
}
_RULES: dict[str, Callable[..., _Pair | Tensor]] = _CONSTRUCTORS | {
    "mul": _multiply,
    "add": _add,
    "view_as_real": lambda z: torch.stack([z.real, z.imag], dim=-1),
    "conj": lambda z: _Pair(z.real, -z.imag),
    "exp": lambda z: _polar(z.real.exp(), z.imag),
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
}
_OPERATORS = {"__mul__": "mul", "__rmul__": "mul", "__add__": "add", "__radd__": "add"}


def _apply_separately(name: str, function: Callable[..., object], arguments: object) -> object:
    """Call `function` on the real and then the imaginary parts of `arguments`, which is (args, kwargs)."""
    has_floats = any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in tree_leaves(arguments))
    if name not in _SEPARABLE or has_floats:
        raise RuntimeError(f"ONNX has no complex numbers, and trtcmp cannot write this {name} without them.")

    def apply_to(field: str) -> object:
        real_arguments = tree_map_only(_Pair, lambda pair: getattr(pair, field), arguments)
        args, kwargs = tree_map_only(torch.dtype, torch.dtype.to_real, real_arguments)
        return function(*args, **kwargs)

    return tree_map(_Pair, apply_to("real"), apply_to("imag"))


def _is_complex(value: object) -> bool:
    """Tell whether `value` is a pair, or a complex number, tensor or dtype."""
    dtype = value.dtype if isinstance(value, Tensor) else value
    return isinstance(value, _Pair | complex) or (isinstance(dtype, torch.dtype) and dtype.is_complex)


class RealPairs(TorchFunctionMode):
    """While this mode is active, PyTorch's functions make and take pairs in place of complex tensors."""

    def __init__(self) -> None:
        self._constants: dict[Tensor, _Pair] = {}
        # The complex results of operations such as an FFT. They stay as they are, for the exporter to refuse.
        self._unsupported: set[object] = set()

    def _to_pair(self, value: object) -> object:
        """Turn a complex value into a pair. A complex tensor predates the trace, so it is constant."""
        if not isinstance(value, Tensor) or not value.is_complex():
            return _Pair(value.real, value.imag) if isinstance(value, complex) else value
        if value not in self._constants:
            array = value.numpy(force=True)
            self._constants[value] = _Pair(*map(torch.from_numpy, (array.real.copy(), array.imag.copy())))
        return self._constants[value]

    def __torch_function__(
        self,
        function: Any,  # a function, a method, or the `__get__` of a property
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        operands = [*filter(_is_complex, tree_leaves((args, kwargs)))]
        if not (operands or name in _CONSTRUCTORS) or not self._unsupported.isdisjoint(operands):
            result = function(*args, **kwargs)
            self._unsupported.update(filter(_is_complex, tree_leaves(result)))
            return result
        args, kwargs = arguments = tree_map(self._to_pair, (args, kwargs))
        if name == "__get__":  # reads a property, such as the shape of a rotary table
            return getattr(args[0], function.__self__.__name__)
        if name in ("dim", "numel", "size", "__len__"):
            return function(args[0].real, *args[1:])
        rule = _RULES.get(_OPERATORS.get(name, name))
        return rule(*args, **kwargs) if rule else _apply_separately(name, function, arguments)
