"""The experiments, their run folders, and the workers and remote models that serve them."""
