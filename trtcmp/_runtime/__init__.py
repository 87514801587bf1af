"""Engines: named tensors in, named tensors out."""
