"""ONNX models as the patterns see them, and the writing of functions for `onnx_function.py`."""
