"""Calling, recording and adapting a diffusers pipeline."""
