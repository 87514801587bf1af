"""Reading, editing and running ONNX graphs. This package imports torch only to evaluate one."""
