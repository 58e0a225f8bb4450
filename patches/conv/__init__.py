"""Convolutions: the memory format that is promised, and the one that the kernel returns."""
