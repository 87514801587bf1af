"""Shipping the engines that were judged: loading, generating, packing, verifying, and Triton."""
