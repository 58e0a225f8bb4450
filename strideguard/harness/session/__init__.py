"""Checks of a whole program or test run."""
