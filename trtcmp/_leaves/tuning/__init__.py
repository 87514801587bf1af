"""`trtcmp tune`: choosing the layers to keep in 16 bits, or the steps to skip, for a quality target."""
