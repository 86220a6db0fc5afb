"""Trying a worker's GPUs: which they are, and whether CUDA computes correctly on them."""
