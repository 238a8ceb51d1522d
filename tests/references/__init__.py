"""Unoptimised reference networks. Tests compare the optimised networks with them, and benchmarks time them."""
