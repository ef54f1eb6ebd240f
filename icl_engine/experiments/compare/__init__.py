"""The decomposition experiment: expand a design into conditions, and measure each from a baseline."""
