"""Reads MindSpore's dumps and summaries."""
