"""For `onnx_patterns.py` and `onnx_function.py` in an operator's folder."""
