"""The typed results, and the run folder that holds them. No torch."""
