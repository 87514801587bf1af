"""Reading, editing and running ONNX graphs. Imports no torch."""
