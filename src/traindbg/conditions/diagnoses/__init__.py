"""Diagnoses of the faults that never make a NaN. They are on by default."""
