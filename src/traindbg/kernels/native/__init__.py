"""The CPU kernel's source, and how it is compiled, cached and loaded. Only a compiler process imports numba."""
