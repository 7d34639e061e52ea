"""Reads Ascend's binary dumps."""
