"""Recorded rows over the steps, thinned to what a screen can show."""
