"""The transformer block and its parts, forward and backward."""
