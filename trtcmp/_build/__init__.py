"""Turns a model into a bundle: calibrates it, exports and checks its graphs, and reuses what is current."""
