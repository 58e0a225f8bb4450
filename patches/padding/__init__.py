"""Stride padding, which Inductor does by default on a GPU."""
