"""Recognizing the layers that TensorRT has no fast 8-bit kernel for."""

from math import prod

from trtcmp._bundle.manifest import Layer
from trtcmp._config.precisions import PRECISIONS

_FP8_MAX_KERNEL_SIZE = 32
_FP8_MIN_CHANNELS = 17
_FP8_HEAD_MULTIPLE = 16
_INT8_MIN_CHANNELS = 5  # This excludes pixels and latents, where rounding also costs most.


def why_slow(layer: Layer, precision: str) -> str | None:
    """Return the reason why quantizing this layer would not make it faster, or None if it would."""
    if layer.kind == "attention":
        if PRECISIONS[precision].integer:
            return "attention has no fused INT8 kernel for these models"
        if (layer.head_size or 0) % _FP8_HEAD_MULTIPLE:
            return f"FP8 attention needs a head size that is a multiple of 16, not {layer.head_size}"
    if layer.kind == "conv" and PRECISIONS[precision].integer:
        if (inputs := layer.weight_shape[1] * layer.groups) < _INT8_MIN_CHANNELS:
            return f"INT8 Tensor Cores take channels 16 at a time, and this convolution reads {inputs}"
    elif layer.kind == "conv":
        outputs, inputs, *kernel = layer.weight_shape
        if prod(kernel) > _FP8_MAX_KERNEL_SIZE:
            return f"an FP8 convolution's kernel may hold {_FP8_MAX_KERNEL_SIZE} values, not {prod(kernel)}"
        if layer.groups > 1:
            return "grouped convolutions have no fast FP8 kernel"
        if min(inputs, outputs) < _FP8_MIN_CHANNELS:
            return f"an FP8 convolution needs more than 16 channels, not {min(inputs, outputs)}"
    return None
