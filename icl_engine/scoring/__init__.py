"""Judging responses and summarising them, with intervals. Nothing here imports torch."""
