"""Choosing the demonstrations that each query is shown."""
