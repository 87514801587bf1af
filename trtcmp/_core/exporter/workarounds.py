"""What every model needs changed to be traced rightly. Each change lasts for one export."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import functional

from trtcmp._core.graph.layers import ATTENTION
from trtcmp._core.graph.tidy import MARK_DOMAIN
from trtcmp._core.pipelines.patching import intercepted_attention, replaced, wrapped
from trtcmp._core.pipelines.probing import given

OPSET = 20


class _Mark(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, tag: str, module: str) -> torch.Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def symbolic(g: Any, value: Any, tag: str, module: str) -> Any:
        return g.op(f"{MARK_DOMAIN}::Mark", value, tag_s=tag, module_s=module).setType(value.type())


def mark(tensor: torch.Tensor, tag: str, module: str) -> torch.Tensor:
    """`tensor`, with a note in the graph of the module that it came from."""
    return _Mark.apply(tensor, tag, module)


class _Attention(torch.autograd.Function):
    """The plain pattern that TensorRT fuses. The exporter's own mixes types under a boolean mask."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, mask: Any, root: float) -> torch.Tensor:
        return query.new_zeros((*query.shape[:-1], value.shape[-1]))

    @staticmethod
    def symbolic(g: Any, query: Any, key: Any, value: Any, mask: Any, root: float) -> Any:
        *outer, rows, columns = range(query.type().dim())
        factor = g.op("Constant", value_t=torch.tensor(root, dtype=query.type().dtype()))
        transposed = g.op("Transpose", key, perm_i=[*outer, columns, rows])
        logits = g.op("MatMul", g.op("Mul", query, factor), g.op("Mul", transposed, factor))
        if given(mask):
            logits = g.op("Add", logits, mask)
        return g.op("MatMul", g.op("Softmax", logits, axis_i=-1), value)


def additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An attention's mask, as what is added to its logits. Half the limit leaves room for a logit."""
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return (~mask).to(dtype) * torch.tensor(torch.finfo(dtype).min / 2, dtype=dtype)


def _attention(name: str, original: Any, query: Any, key: Any, value: Any, **options: Any) -> torch.Tensor:
    mask = options["attn_mask"]
    if options["is_causal"]:
        mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
    mask = None if mask is None else additive(mask, query.dtype)
    if options["enable_gqa"]:
        key, value = (t.repeat_interleave(int(query.shape[-3] // t.shape[-3]), dim=-3) for t in (key, value))
    return mark(_Attention.apply(query, key, value, mask, options["scale"] ** 0.5), ATTENTION, name)


def _unflatten(tensor: torch.Tensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
    """The exporter's unflatten silently freezes the traced shape."""
    dim %= tensor.ndim
    return tensor.reshape(*tensor.shape[:dim], *sizes, *tensor.shape[dim + 1 :])


def _squeeze(tensor: torch.Tensor, dim: Any = None) -> torch.Tensor:
    """PyTorch leaves an axis that is not 1 alone. The exporter fails on it, or emits an If."""
    if not isinstance(dim, int) or not tensor.ndim:
        return torch.squeeze(tensor) if dim is None else torch.squeeze(tensor, dim)
    return tensor.select(dim, 0) if tensor.shape[dim] == 1 else tensor


def _movedim(tensor: torch.Tensor, source: Any, destination: Any) -> torch.Tensor:
    """The exporter leaves a negative axis in the permutation."""
    ends = ([axes] if isinstance(axes, int) else axes for axes in (source, destination))
    moved_from, moved_to = ([axis % tensor.ndim for axis in axes] for axes in ends)
    return torch.movedim(tensor, moved_from, moved_to)


def _interpolate(original: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The exporter has no nearest-exact. At whole factors it picks the same values as nearest."""
    options = dict(zip(("size", "scale_factor", "mode", "align_corners"), args, strict=False)) | kwargs
    factors = options.get("scale_factor") or 0.5
    factors = factors if isinstance(factors, Sequence) else [factors]
    if options.get("mode") == "nearest-exact" and all(factor % 1 == 0 for factor in factors):
        return original(x, **options | {"mode": "nearest"})
    return original(x, *args, **kwargs)


def _repeat_interleave(x: torch.Tensor, repeats: Any, dim: int | None = None, **options: Any) -> torch.Tensor:
    """The exporter's can be a Loop or a Tile with traced counts, even for a count of one."""
    if isinstance(repeats, torch.Tensor) and repeats.ndim:
        return torch.repeat_interleave(x, repeats, dim, **options)
    if dim is None:
        return x.reshape(-1, 1).expand(-1, repeats).flatten()
    dim %= x.ndim
    return torch.stack([x] * int(repeats), dim + 1).flatten(dim, dim + 1) if repeats != 1 else x


def _assign(x: torch.Tensor, index: Any, value: Any) -> None:
    """The exporter writes into a slice by a scatter, with an index for each value. This selects instead."""
    items = list(index) if isinstance(index, tuple) else [index]
    for at in [at for at, item in enumerate(items) if item is ...]:  # which the exporter cannot scatter past
        items[at : at + 1] = [slice(None)] * (x.ndim - sum(map(_axes_indexed, items)))
    if not all(type(item) in (slice, int) for item in items) or not x[index].numel():
        return torch._C.TensorBase.__setitem__(x, tuple(items) if isinstance(index, tuple) else index, value)
    spread = torch.as_tensor(value).to(x.dtype) if isinstance(value, int | float) else value.to(x.dtype)
    spread, inside = spread.expand_as(x[index]) if spread.ndim else spread, torch.tensor(True)
    for axis, item in enumerate(items):
        places, trailing = torch.arange(x.shape[axis]), [1] * (x.ndim - axis - 1)
        if isinstance(item, int):
            spread, item = spread.unsqueeze(axis) if spread.ndim else spread, slice(item, item + 1 or None)
        if any(bound is not None for bound in (item.start, item.stop, item.step)):
            chosen = places[item]
            nearest = torch.div(places - chosen[0], item.step or 1, rounding_mode="trunc")
            nearest = nearest * ((nearest > 0) & (nearest < chosen.shape[0])).long()
            inside = inside & (chosen[nearest] == places).reshape(-1, *trailing)
            spread = spread.index_select(axis, nearest) if spread.ndim else spread
    x.copy_(_choose(inside, spread, x))


def _axes_indexed(item: Any) -> int:
    if isinstance(item, torch.Tensor) and item.dtype == torch.bool:
        return item.ndim
    return int(item is not None and item is not ...)


def _choose(condition: torch.Tensor, where_true: torch.Tensor, otherwise: torch.Tensor) -> torch.Tensor:
    """ONNX Runtime has no Where of booleans."""
    if otherwise.dtype == torch.bool:
        return torch.where(condition, where_true.int(), otherwise.int()).bool()
    return torch.where(condition, where_true, otherwise)


def _pad(original: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """TensorRT has no Pad of booleans."""
    return (
        original(x.int(), *args, **kwargs).bool() if x.dtype == torch.bool else original(x, *args, **kwargs)
    )


def _masked_fill(x: torch.Tensor, mask: torch.Tensor, value: Any) -> torch.Tensor:
    if x.dtype != torch.bool:
        return torch.masked_fill(x, mask, value)
    return _choose(mask, torch.tensor(bool(value)), x)


def _rms_norm(
    x: torch.Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> torch.Tensor:
    """The exporter has no rms_norm. The squares need FP32."""
    wide = x.float()
    mean = (wide * wide).mean(tuple(range(-len(shape), 0)), keepdim=True)
    normed = (wide * torch.rsqrt(mean + (torch.finfo(torch.float32).eps if eps is None else eps))).to(x.dtype)
    return normed if weight is None else normed * weight


_METHODS = {
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "movedim": _movedim,
    "repeat_interleave": _repeat_interleave,
    "__setitem__": _assign,
    "masked_fill": _masked_fill,
}


@contextmanager
def workarounds(module: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(intercepted_attention(module, _attention))
        for name, method in _METHODS.items():
            stack.enter_context(replaced(torch.Tensor, name, method))
        stack.enter_context(wrapped(functional, "interpolate", _interpolate))
        stack.enter_context(wrapped(functional, "pad", _pad))
        stack.enter_context(replaced(functional, "rms_norm", _rms_norm))
        yield
