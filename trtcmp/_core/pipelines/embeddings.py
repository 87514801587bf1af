"""A cache of the text encoders' results. Most requests repeat the negative prompt, and some the prompt."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper

import torch
from pydantic import JsonValue
from torch.utils._pytree import tree_leaves

from trtcmp._core.pipelines.calls import Call, Fields, join_result, split_result
from trtcmp._core.pipelines.patching import replaced
from trtcmp._core.pipelines.protocol import Pipeline, modules_of
from trtcmp._util.files import digest

MAX_BYTES = 256 << 20


def is_text_encoder(name: str) -> bool:
    return name.startswith("text_encoder")


def text_encoders(pipeline: Pipeline) -> dict[str, torch.nn.Module]:
    return {name: module for name, module in modules_of(pipeline).items() if is_text_encoder(name)}


@dataclass(frozen=True)
class _Entry:
    """One result, taken apart as `split_result` does."""

    tensors: dict[str, torch.Tensor]
    nesting: JsonValue
    result_class: type
    device: torch.device

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def result(self) -> object:
        """Return a copy, since a pipeline may write into its embeddings."""
        copies = {name: tensor.to(self.device, copy=True) for name, tensor in self.tensors.items()}
        joined = join_result(copies, self.nesting)
        return self.result_class(**joined) if isinstance(joined, Fields) else joined


class EmbeddingCache:
    """Keeps the results that were used last, up to `max_bytes`: where they were computed, or `on_host`."""

    def __init__(self, max_bytes: float = MAX_BYTES, *, on_host: bool = False) -> None:
        self._max_bytes, self._on_host = max_bytes, on_host
        self._entries: dict[
            tuple[str, str], _Entry
        ] = {}  # by encoder and call, the least recently used first
        self.bytes = 0
        self.read_only = False
        self.bypassed: set[str] = set()  # the encoders whose results may change at any time

    def drop(self, encoder: str) -> None:
        """Forget an encoder's results, because its weights have changed."""
        for key in [key for key in self._entries if key[0] == encoder]:
            self.bytes -= self._entries.pop(key).bytes

    @contextmanager
    def answering(self, pipeline: Pipeline) -> Iterator[None]:
        """Answer the calls of the pipeline's text encoders from the cache, and add the others to it."""
        with ExitStack() as stack:
            for name, module in text_encoders(pipeline).items():
                if name not in self.bypassed:
                    cached = update_wrapper(
                        partial(self._encode, name, module, module.forward), module.forward
                    )
                    stack.enter_context(replaced(module, "forward", cached))
            yield

    def _encode(
        self,
        name: str,
        module: torch.nn.Module,
        forward: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        if (
            call_key := _key_of({"args": args, "dtype": str(getattr(module, "dtype", "")), **kwargs})
        ) is None:
            return forward(*args, **kwargs)
        if entry := self._entries.pop(key := (name, call_key), None):
            self._entries[key] = entry
            return entry.result()
        result = forward(*args, **kwargs)
        tensors, nesting = split_result(result)
        if tensors and not self.read_only and sum(t.nbytes for t in tensors.values()) <= self._max_bytes:
            device = next(iter(tensors.values())).device
            copies = {
                field: t.detach().to("cpu" if self._on_host else device, copy=True)
                for field, t in tensors.items()
            }
            self._add(key, _Entry(copies, nesting, type(result), device))
        return result

    def _add(self, key: tuple[str, str], entry: _Entry) -> None:
        self._entries[key] = entry
        self.bytes += entry.bytes
        while self.bytes > self._max_bytes:
            self.bytes -= self._entries.pop(next(iter(self._entries))).bytes


def _key_of(arguments: Mapping[str, object]) -> str | None:
    """Hash a text encoder's call, or return None if it holds more than tokens and plain values.

    That is so, for example, when a language model is writing a prompt.
    """
    call = Call.of(arguments)
    plain = all(isinstance(leaf, int | float | str | None) for leaf in tree_leaves(call.constants))
    if not plain or any(tensor.is_floating_point() for tensor in call.tensors.values()):
        return None
    return digest(call.frozen(), {field: (str(t.device), t.tolist()) for field, t in call.tensors.items()})
