"""`trtcmp inspect`: a bundle's layers and kernels, and why a variant is slow."""
