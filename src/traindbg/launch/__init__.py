"""Starts and ends a watched job."""
