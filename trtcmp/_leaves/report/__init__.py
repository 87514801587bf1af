"""A report as files and on the terminal. Needs neither TensorRT nor ModelOpt."""
