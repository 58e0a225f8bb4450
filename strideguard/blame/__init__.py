"""Finds the cause of a fault: trials, bisection and cures."""
