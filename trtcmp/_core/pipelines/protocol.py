"""The type of a pipeline, as far as trtcmp relies on it."""

import inspect
from typing import Any, Protocol

import torch


class Pipeline(Protocol):
    """A diffusers pipeline, or a `trtcmp.Model` that `as_pipeline` has wrapped as one."""

    components: dict[str, object]

    @property
    def _execution_device(self) -> torch.device:
        """The device that it computes on, even while its modules are offloaded."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Generate samples. The arguments and the result differ between pipeline classes."""

    def __getattr__(self, name: str) -> Any:
        """Return a component such as `unet` or `scheduler`. They differ between pipeline classes."""

    def __setattr__(self, name: str, value: object) -> None: ...


def modules_of(pipeline: Pipeline) -> dict[str, torch.nn.Module]:
    """Return the components that are networks, which leaves out tokenizers and the scheduler."""
    return {name: value for name, value in pipeline.components.items() if isinstance(value, torch.nn.Module)}


def parameters(pipeline: Pipeline) -> list[str]:
    """Return the names of the arguments that a call of the pipeline accepts."""
    return list(inspect.signature(pipeline.__call__).parameters)
