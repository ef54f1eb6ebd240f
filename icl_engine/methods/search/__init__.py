"""The search for the best share of neurons (p) and gain (alpha)."""
