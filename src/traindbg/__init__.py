"""A training debugger for PyTorch."""
