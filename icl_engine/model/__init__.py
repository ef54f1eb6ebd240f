"""Checkpoints, the forward and backward pass, and each backend's operations."""
