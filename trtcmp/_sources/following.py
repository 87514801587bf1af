"""Following tensors through one of diffusers' converters, which drop what they do not know in silence."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from trtcmp._sources.layouts import Tensors


class _Followed(torch.Tensor):
    keys: frozenset[str] = frozenset()  # of the file's tensors that it was made from

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keys = keys_behind(tree_leaves((args, kwargs)))
        result = super().__torch_function__(func, types, args, kwargs)
        for each in tree_leaves(result):
            if isinstance(each, cls):
                each.keys = keys
        return result


def followed(tensors: Tensors) -> Tensors:
    marked: Tensors = {}
    for key, tensor in tensors.items():
        marked[key] = own = tensor.as_subclass(_Followed)
        own.keys = frozenset([key])
    return marked


def keys_behind(tensors: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*(each.keys for each in tensors if isinstance(each, _Followed)))
