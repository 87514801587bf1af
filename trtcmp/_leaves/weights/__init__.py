"""`trtcmp weights`: what each number format does to a model's weights, read straight from safetensors."""
