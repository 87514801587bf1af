"""TensorRT: choosing a target, compiling a plan, listing its kernels and estimating its time."""
