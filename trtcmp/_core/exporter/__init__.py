"""Tracing a PyTorch module to ONNX."""
