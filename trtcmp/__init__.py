"""Build FP8 and INT8 TensorRT engines from diffusion models, and judge them."""

__version__ = "0.1.0"
