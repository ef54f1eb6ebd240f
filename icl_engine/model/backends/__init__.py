"""The operations that the block is written in, and each backend's implementation of them."""
