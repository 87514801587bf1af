"""The type of a pipeline, as far as trtcmp relies on it."""

from typing import Any, Protocol

import torch


class Pipeline(Protocol):
    """A diffusers pipeline, or a `trtcmp.Model` that `as_pipeline` has wrapped as one."""

    components: dict[str, object]

    @property
    def _execution_device(self) -> torch.device:
        """The device that its tensors are on, even while its modules are offloaded."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Generate samples. Each pipeline class has arguments and a result of its own."""

    def __getattr__(self, name: str) -> Any:
        """Components such as `unet` and `scheduler` are attributes, and differ between pipeline classes."""

    def __setattr__(self, name: str, value: object) -> None: ...


def modules_of(pipeline: Pipeline) -> dict[str, torch.nn.Module]:
    """Return the components that are networks, which leaves out tokenizers and the scheduler."""
    return {name: one for name, one in pipeline.components.items() if isinstance(one, torch.nn.Module)}
