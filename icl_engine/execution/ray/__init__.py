"""Spreading an engine's jobs over a Ray cluster."""
