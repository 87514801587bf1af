"""Stand-ins for the driver's two libraries, CUDA and NVML, as NVIDIA documents them."""

import ctypes
import os
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock
from uuid import UUID, uuid4

import pynvml

from trtcmp._util import hardware

_NO_DEVICE, _UNKNOWN = 100, 999


@dataclass
class Card:
    name: str
    capability: tuple[int, int] = (8, 9)
    memory_bytes: int = 24 << 30
    used_bytes: Callable[[], int] = lambda: 0
    parent: "Card | None" = None  # of a MIG instance
    uuid: UUID = field(default_factory=uuid4)

    @property
    def label(self):
        return f"{'MIG' if self.parent else 'GPU'}-{self.uuid}"


class _Cuda:
    """Numbers the fastest card first, unless told otherwise, and takes the start of a UUID."""

    def __init__(self, cards, works):
        if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            cards = sorted(cards, key=lambda card: card.capability, reverse=True)
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        named = (card for i, card in enumerate(cards) if first == str(i) or card.label.startswith(first))
        self._card, self._works = next(named, None), works

    def cuInit(self, flags):
        return _UNKNOWN if not self._works else 0 if self._card else _NO_DEVICE

    def cuDeviceGet(self, device, ordinal):
        return _written(device, ordinal)

    def cuDeviceGetName(self, name, length, device):
        name.value = self._card.name.encode()
        return 0

    def cuDeviceGetAttribute(self, value, attribute, device):
        return _written(value, dict(zip((75, 76), self._card.capability, strict=True))[attribute])

    def cuDeviceTotalMem_v2(self, size, device):
        return _written(size, self._card.memory_bytes)

    def cuDeviceGetUuid_v2(self, uuid, device):
        uuid.raw = self._card.uuid.bytes
        return 0


def _written(reference, value):
    reference._obj.value = value
    return 0


def _require(condition, code):
    if not condition:
        raise pynvml.NVMLError(code)


@contextmanager
def fake_driver(*cards, cuda=True, nvml=True, **environment):
    """`cards` are in the order of their bus ids. Without `cuda` or `nvml`, that library does not start."""
    parents = [card.parent for card in cards if card.parent]
    whole = [card.parent or card for card in cards]
    handles = {str(i): card for i, card in enumerate(whole)} | {card.label: card for card in (*whole, *cards)}

    def handle(key):
        _require(str(key) in handles, pynvml.NVML_ERROR_NOT_FOUND)
        return handles[str(key)]

    def memory(card):
        _require(card not in parents, pynvml.NVML_ERROR_NO_PERMISSION)
        return SimpleNamespace(total=card.memory_bytes, used=card.used_bytes())

    functions = {
        "nvmlInit": lambda: _require(nvml, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND),
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetHandleByUUID": handle,
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlSystemGetDriverVersion": lambda: "610.0",
        "nvmlDeviceGetMemoryInfo": memory,
    }
    loader = SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: _Cuda(cards, cuda)})
    with (
        mock.patch.multiple(pynvml, **functions),
        mock.patch.object(hardware, "ctypes", loader),
        mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": ""} | environment),
    ):
        yield
