"""Comparing a backend's kernels with the plain reference, on the device that is to run them."""
