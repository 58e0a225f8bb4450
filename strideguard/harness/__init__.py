"""Compares compiled with eager, and names the op and the line at fault."""
