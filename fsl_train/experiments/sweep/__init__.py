"""Sweeps: grids of runs, with tables beside published values."""
