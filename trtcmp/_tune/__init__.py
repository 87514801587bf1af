"""`trtcmp tune`: which layers go back to 16 bits, to reach a quality or to spend a budget."""
