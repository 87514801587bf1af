"""The bundle format: its manifest, and safe reading and writing of its folder."""
