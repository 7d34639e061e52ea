"""Statistics of a tensor, in one pass."""
