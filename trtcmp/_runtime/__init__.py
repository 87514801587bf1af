"""Running one variant: its engines, placed inside the diffusers pipeline's own denoising loop."""
