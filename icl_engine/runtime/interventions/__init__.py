"""The two ways to change a model as it runs: masks of FFN gains, and patches of activations."""
