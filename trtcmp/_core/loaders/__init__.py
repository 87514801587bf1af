"""Finding a model's files, and loading them as a diffusers pipeline."""
