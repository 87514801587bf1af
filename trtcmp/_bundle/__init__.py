"""Defines the bundle format, and reads and writes a bundle's folder safely."""
