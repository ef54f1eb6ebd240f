"""Repeating a run or a study from its record."""
