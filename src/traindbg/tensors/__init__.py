"""Looks into whole tensors, as NumPy arrays of any size. Needs no torch."""
