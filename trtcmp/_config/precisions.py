"""The number formats. Options and stored records name one, and code looks up its properties here."""

from dataclasses import dataclass
from typing import Literal

Granularity = Literal["tensor", "channel"] | int  # what shares a scale; a number is a block within a channel


@dataclass(frozen=True)
class Format:
    """A number format that a layer can compute in."""

    name: str  # as users type it
    dtype: str  # as PyTorch, NumPy and manifests have it
    width_bits: int
    spellings: str  # a regular expression for TensorRT's names for it
    rate: float  # the speed of its matrix products, relative to FP16's. Plans never use TF32.


@dataclass(frozen=True)
class Precision(Format):
    """A format that layers are quantized to."""

    largest: float
    bits: int | tuple[int, int]  # as ModelOpt writes it: a width, or exponent and mantissa bits
    weight_scales: Granularity  # in the stock recipe
    oldest_gpu: int  # compute capability, as in sm89

    @property
    def integer(self) -> bool:
        return isinstance(self.bits, int)

    @property
    def block(self) -> int:
        """How many input channels share a scale that is computed at run time. 0 for static scales."""
        return self.weight_scales if isinstance(self.weight_scales, int) else 0

    def for_layer(self, weight_shape: tuple[int, ...]) -> "Precision":
        """Return the precision that a layer takes in a variant of this precision.

        Block scales need a Linear layer whose input channels divide into blocks. Other layers fall back to
        FP8.
        """
        return (
            self if not self.block or (len(weight_shape) == 2 and not weight_shape[1] % self.block) else FP8
        )


FP16 = Format("fp16", "float16", 16, "fp16|half|f16", 1)
BF16 = Format("bf16", "bfloat16", 16, "bf16|bfloat16", 1)
FP32 = Format("fp32", "float32", 32, "fp32|float|f32|tf32", 1 / 8)
INT8 = Precision("int8", "int8", 8, "int8|i8", 2, 127, 8, "channel", oldest_gpu=75)
FP8 = Precision("fp8", "float8_e4m3fn", 8, "fp8|fp8e4m3|e4m3", 2, 448, (4, 3), "tensor", oldest_gpu=89)
NVFP4 = Precision("nvfp4", "float4_e2m1fn", 4, "fp4|fp4e2m1|e2m1", 4, 6, (2, 1), 16, oldest_gpu=100)

FORMATS = {fmt.name: fmt for fmt in (NVFP4, FP8, INT8, FP16, BF16, FP32)}  # the narrowest first
PRECISIONS = {name: fmt for name, fmt in reversed(FORMATS.items()) if isinstance(fmt, Precision)}
FLOAT_DTYPES = {name: fmt.dtype for name, fmt in FORMATS.items() if name not in PRECISIONS}
NAMES = {fmt.dtype: name for name, fmt in FORMATS.items()}

UNKNOWN = "unknown"  # the precision of a kernel that the compiler does not describe

FP16_MAX = 65504.0
FP4_CODES = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))  # by their bits
LEAST_BLOCK_SCALE = 2.0**-9  # FP8's smallest number
TOKEN_FLOOR = 2.0**-14  # the least scale of a token, for one of all zeros: FP16's smallest normal number

# The relative L2 from PyTorch that one call of a correct graph stays within, by the graph's dtype.
TOLERANCES = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 8e-2}
QUANTIZED_TOLERANCE = 0.3  # for a quantized variant that serves as a reference
