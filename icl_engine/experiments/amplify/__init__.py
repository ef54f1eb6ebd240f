"""The amplification experiment: find a mask or a vector, and test it beside its baselines."""
