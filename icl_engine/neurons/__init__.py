"""Masks: scoring, search, tuning and export."""
