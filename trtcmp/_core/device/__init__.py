"""The GPU: CUDA streams, graphs and events, and how much memory each stage needs."""
