"""Changes to other people's objects that last for one block."""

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
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def wrapped(owner: Any, method: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send calls of the method to `wrapper(original, ...)`."""
    return replaced(owner, method, partial(wrapper, getattr(owner, method)))


@contextmanager
def intercepted_calls(
    pipeline: Pipeline, answer: Callable[[dict[str, Any], Callable[..., Any]], Any]
) -> Iterator[None]:
    """Send calls of the pipeline to `answer(arguments, proceed)`; `proceed(**arguments)` makes one.

    Python looks for __call__ on the class, so for this block the pipeline is of a subclass.
    """
    own = pipeline.__class__
    with replaced(pipeline, "_trtcmp_answer", answer):
        pipeline.__class__ = own if hasattr(own, "_trtcmp_answer") else _answering(own)
        try:
            yield
        finally:
            pipeline.__class__ = own


@cache
def _answering(kind: Any) -> type:
    signature = inspect.signature(kind.__call__)

    @wraps(kind.__call__)
    def proceed(self: Any, **arguments: Any) -> Any:
        """A call may be made twice, and some pipelines write their template into the list of prompts."""
        copies = {name: list(value) for name, value in arguments.items() if type(value) is list}
        return kind.__call__(self, **arguments | copies)

    @wraps(kind.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._trtcmp_answer is None:  # another pipeline of this class, as from_pipe makes
            return kind.__call__(self, *args, **kwargs)
        signature.bind(self, *args, **kwargs)  # raises the TypeError that the stock pipeline would
        given = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
        return self._trtcmp_answer(given, partial(proceed, self))

    members = {"__call__": call, "_trtcmp_answer": None, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


@contextmanager
def intercepted_attention(root: torch.nn.Module, handle: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Send each scaled_dot_product_attention under `root` to `handle(name, original, query, key, ...)`.

    `name` is that of the innermost module that is running. The scale is always given.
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

    def leave(*_: Any) -> None:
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
