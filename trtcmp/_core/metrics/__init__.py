"""Measuring images and videos against their references. Needs neither TensorRT nor ModelOpt."""
