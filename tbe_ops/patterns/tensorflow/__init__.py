"""For `tensorflow_patterns.py` in an operator's folder."""
