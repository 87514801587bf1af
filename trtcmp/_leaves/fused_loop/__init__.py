"""The whole denoising loop as one CUDA graph. docs/guides/speed.md describes when it can be used."""
