"""Shipping the engines that were judged: loading, generating, packing and verifying."""
