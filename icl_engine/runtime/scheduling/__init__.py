"""Deciding what the model computes next: the prefix tree, waves, cache slots and the scheduler."""
