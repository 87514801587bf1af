"""Replaces the operations that the TorchScript exporter lacks, gets wrong, or writes badly for TensorRT.

The replacements apply to every model, and last for one export. An autograd Function here is a custom
operator: its `forward` runs during the trace, and its `symbolic` writes the ONNX nodes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import Value
from torch.nn import functional

from trtcmp._core.graph.layers import ATTENTION
from trtcmp._core.graph.tidy import MARK_DOMAIN
from trtcmp._core.pipelines.patching import intercepted_attention, replaced, wrapped
from trtcmp._core.pipelines.probing import is_present

if TYPE_CHECKING:
    from torch.onnx._internal.torchscript_exporter.jit_utils import GraphContext


class _Mark(torch.autograd.Function):
    @staticmethod
    def forward(context: object, tensor: Tensor, tag: str, module: str) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def symbolic(g: "GraphContext", value: Value, tag: str, module: str) -> Value:
        return g.op(f"{MARK_DOMAIN}::Mark", value, tag_s=tag, module_s=module).setType(value.type())


def mark(tensor: Tensor, tag: str, module: str) -> Tensor:
    """Pass `tensor` through a node that names the module it came from. `tidy` turns that into metadata."""
    return _Mark.apply(tensor, tag, module)


class _Attention(torch.autograd.Function):
    """Writes attention as the plain pattern that TensorRT fuses.

    The exporter's own pattern mixes dtypes under a boolean mask. `factor` is the square root of the scale,
    and multiplies both the query and the key.
    """

    @staticmethod
    def forward(
        context: object, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, factor: float
    ) -> Tensor:
        return query.new_zeros((*query.shape[:-1], value.shape[-1]))

    @staticmethod
    def symbolic(
        g: "GraphContext", query: Any, key: Value, value: Value, mask: Value, factor: float
    ) -> Value:
        *batch_axes, rows, columns = range(query.type().dim())
        constant = g.op("Constant", value_t=torch.tensor(factor, dtype=query.type().dtype()))
        transposed = g.op("Transpose", key, perm_i=[*batch_axes, columns, rows])
        logits = g.op("MatMul", g.op("Mul", query, constant), g.op("Mul", transposed, constant))
        if is_present(mask):
            logits = g.op("Add", logits, mask)
        return g.op("MatMul", g.op("Softmax", logits, axis_i=-1), value)


def additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert an attention mask to the term that is added to the logits.

    A masked position gets half of the dtype's minimum, so that adding a logit cannot overflow.
    """
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return (~mask).to(dtype) * torch.tensor(torch.finfo(dtype).min / 2, dtype=dtype)


def _attention(
    module: str,
    original: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float,
    enable_gqa: bool,
) -> Tensor:
    """Trace scaled_dot_product_attention as `_Attention`, marked with the name of its module."""
    if is_causal:
        attn_mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
    mask = None if attn_mask is None else additive_mask(attn_mask, query.dtype)
    if enable_gqa:
        key, value = (x.repeat_interleave(int(query.shape[-3] // x.shape[-3]), dim=-3) for x in (key, value))
    return mark(_Attention.apply(query, key, value, mask, scale**0.5), ATTENTION, module)


def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Unflatten with a reshape, because the exporter's unflatten silently freezes the traced shape."""
    dim %= x.ndim
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _squeeze(x: Tensor, dim: int | tuple[int, ...] | None = None) -> Tensor:
    """Keep an axis whose size is not 1, as PyTorch does. The exporter fails on it, or writes an If."""
    if not isinstance(dim, int) or not x.ndim:
        return torch.squeeze(x) if dim is None else torch.squeeze(x, dim)
    return x.select(dim, 0) if x.shape[dim] == 1 else x


def _movedim(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Count the axes from the front, because the exporter leaves negative ones in its permutation."""

    def from_front(axes: int | Sequence[int]) -> list[int]:
        return [axis % x.ndim for axis in ([axes] if isinstance(axes, int) else axes)]

    return torch.movedim(x, from_front(source), from_front(destination))


def _interpolate(original: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Replace nearest-exact, which the exporter lacks, with nearest. They agree at integer scale factors."""
    options = dict(zip(("size", "scale_factor", "mode", "align_corners"), args, strict=False)) | kwargs
    factors = options.get("scale_factor")
    factors = factors if isinstance(factors, Sequence) else [factors]
    if options.get("mode") == "nearest-exact" and all(factor and factor % 1 == 0 for factor in factors):
        return original(x, **options | {"mode": "nearest"})
    return original(x, *args, **kwargs)


def _repeat_interleave(
    x: Tensor, repeats: Any, dim: int | None = None, output_size: int | None = None
) -> Tensor:
    """Repeat by stacking or expanding, if all elements have the same count.

    The exporter can write a Loop, or a Tile with the traced counts frozen in, even for a count of one.
    """
    if isinstance(repeats, Tensor) and repeats.ndim:
        return torch.repeat_interleave(x, repeats, dim, output_size=output_size)
    if dim is None:
        return x.reshape(-1, 1).expand(-1, repeats).flatten()
    dim %= x.ndim
    return torch.stack([x] * int(repeats), dim + 1).flatten(dim, dim + 1) if repeats != 1 else x


def _setitem(x: Tensor, index: Any, value: Tensor | float) -> None:
    """Trace `x[index] = value` as a Where, if the index holds only slices and integers.

    The exporter writes a scatter, which needs an index for every element that is assigned.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    # Spell out an ellipsis, because the exporter cannot scatter past one.
    for at in [at for at, item in enumerate(items) if item is ...]:
        items[at : at + 1] = [slice(None)] * (x.ndim - sum(map(_axes_indexed, items)))
    if not all(type(item) in (slice, int) for item in items) or not x[index].numel():
        return torch._C.TensorBase.__setitem__(x, tuple(items) if isinstance(index, tuple) else index, value)
    # Axis by axis, `spread` grows to the shape of x, and `assigned` narrows to the positions in the index.
    spread = (torch.as_tensor(value) if isinstance(value, int | float) else value).to(x.dtype)
    spread = spread.expand_as(x[index]) if spread.ndim else spread
    assigned = torch.tensor(True)
    for axis, item in enumerate(items):
        positions, trailing = torch.arange(x.shape[axis]), [1] * (x.ndim - axis - 1)
        if isinstance(item, int):
            spread = spread.unsqueeze(axis) if spread.ndim else spread
            item = slice(item, item + 1 or None)
        if any(bound is not None for bound in (item.start, item.stop, item.step)):
            targets = positions[item]
            # For each position in x, find the element of the slice that could land there, or else use 0.
            sources = torch.div(positions - targets[0], item.step or 1, rounding_mode="trunc")
            sources = sources * ((sources > 0) & (sources < targets.shape[0])).long()
            assigned = assigned & (targets[sources] == positions).reshape(-1, *trailing)
            spread = spread.index_select(axis, sources) if spread.ndim else spread
    x.copy_(_where(assigned, spread, x))


def _axes_indexed(item: object) -> int:
    """Count the axes that one item of an index consumes."""
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.ndim
    return int(item is not None and item is not ...)


def _where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Choose between booleans as integers, because ONNX Runtime has no Where for booleans."""
    if if_false.dtype == torch.bool:
        return torch.where(condition, if_true.int(), if_false.int()).bool()
    return torch.where(condition, if_true, if_false)


def _masked_fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    """Fill booleans through `_where`, because the exporter would write a Where of booleans."""
    if x.dtype == torch.bool:
        return _where(mask, torch.tensor(bool(value)), x)
    return torch.masked_fill(x, mask, value)


def _pad(original: Callable[..., Tensor], x: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Pad booleans as integers, because TensorRT has no Pad for booleans."""
    if x.dtype == torch.bool:
        return original(x.int(), *args, **kwargs).bool()
    return original(x, *args, **kwargs)


def rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Spell out rms_norm, which the exporter lacks. The squares are in FP32, since FP16 would overflow."""
    wide = x.float()
    mean = (wide * wide).mean(tuple(range(-len(shape), 0)), keepdim=True)
    normed = (wide * torch.rsqrt(mean + (torch.finfo(torch.float32).eps if eps is None else eps))).to(x.dtype)
    return normed if weight is None else normed * weight


_TENSOR_METHODS = {
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "movedim": _movedim,
    "repeat_interleave": _repeat_interleave,
    "__setitem__": _setitem,
    "masked_fill": _masked_fill,
}


@contextmanager
def workarounds(module: torch.nn.Module) -> Iterator[None]:
    """Patch PyTorch, for the whole process, while `module` is traced."""
    with (
        intercepted_attention(module, _attention),
        wrapped(functional, "interpolate", _interpolate),
        wrapped(functional, "pad", _pad),
        replaced(functional, "rms_norm", rms_norm),
        ExitStack() as stack,
    ):
        for name, method in _TENSOR_METHODS.items():
            stack.enter_context(replaced(Tensor, name, method))
        yield
