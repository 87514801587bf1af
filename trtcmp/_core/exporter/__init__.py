"""Traces a PyTorch module to ONNX."""
