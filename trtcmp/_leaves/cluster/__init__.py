"""Spreading a comparison's samples over the workers of a Ray cluster."""
