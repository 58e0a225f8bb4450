"""Tools for Inductor's IR."""
