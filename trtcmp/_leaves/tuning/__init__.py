"""Implements `trtcmp tune`, which chooses the layers to keep in 16 bits, or the steps to skip."""
