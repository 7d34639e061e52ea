"""Reads msprobe's dumps."""
