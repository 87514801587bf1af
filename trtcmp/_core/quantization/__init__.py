"""Choosing layers, scales and corrections, and writing them into a graph."""
