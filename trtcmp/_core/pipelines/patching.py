"""Temporary patches to pipelines, modules and torch's functions. Each is undone when its block ends."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch.nn import functional

from trtcmp._core.pipelines.protocol import Pipeline

_MISSING = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the block. One that `owner` lacked, or had from its class, is deleted again."""
    previous = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if previous is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)


def wrapped(owner: object, method: str, wrapper: Callable[..., object]) -> AbstractContextManager[None]:
    """Send calls of the method to `wrapper(original, ...)` for the block."""
    return replaced(owner, method, partial(wrapper, getattr(owner, method)))


@contextmanager
def intercepted_calls(
    pipeline: Pipeline, handle: Callable[[dict[str, Any], Callable[..., Any]], object]
) -> Iterator[None]:
    """Send calls of the pipeline to `handle(arguments, proceed)`. `proceed(**arguments)` makes the real call.

    Python looks up `__call__` on the class, so the pipeline's class is swapped for a subclass in the block.
    """
    base = pipeline.__class__
    with replaced(pipeline, "_trtcmp_handler", handle):
        pipeline.__class__ = base if hasattr(base, "_trtcmp_handler") else _intercepting_subclass(base)
        try:
            yield
        finally:
            pipeline.__class__ = base


@cache
def _intercepting_subclass(base: type[Pipeline]) -> type:
    """Make a subclass of the same name whose `__call__` goes to the instance's `_trtcmp_handler`."""
    signature = inspect.signature(base.__call__)

    @wraps(base.__call__)
    def proceed(self: Pipeline, **arguments: object) -> object:
        # Lists are copied, because some pipelines write their template into the list of prompts, and a
        # handler may make the same call twice.
        copies = {name: list(value) for name, value in arguments.items() if type(value) is list}
        return base.__call__(self, **arguments | copies)

    @wraps(base.__call__)
    def call(self: Pipeline, *args: object, **kwargs: object) -> object:
        if self._trtcmp_handler is None:  # another instance of this subclass, such as from_pipe makes
            return base.__call__(self, *args, **kwargs)
        signature.bind(self, *args, **kwargs)  # raises the TypeError that the unpatched pipeline would
        arguments = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
        return self._trtcmp_handler(arguments, partial(proceed, self))

    members = {"__call__": call, "_trtcmp_handler": None, "__module__": base.__module__}
    return type(base.__name__, (base,), members)


@contextmanager
def intercepted_attention(root: torch.nn.Module, handle: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Send each scaled_dot_product_attention under `root` to `handle(name, original, query, key, ...)`.

    `name` is that of the innermost running module that has children. `handle` always gets a `scale`.
    """
    original = functional.scaled_dot_product_attention
    running: list[str] = []

    def attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        call = partial(handle, running[-1] if running else "attention", original)
        scale = int(query.shape[-1]) ** -0.5 if scale is None else float(scale)
        return call(
            query, key, value, attn_mask=attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )

    def leave(*_: object) -> None:
        running.pop()

    with ExitStack() as stack:
        for name, module in root.named_modules():
            if name and next(module.children(), None) is not None:
                stack.enter_context(
                    module.register_forward_pre_hook(lambda *_, name=name: running.append(name))
                )
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
        stack.enter_context(replaced(functional, "scaled_dot_product_attention", attention))
        yield
