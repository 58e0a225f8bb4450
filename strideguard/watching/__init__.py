"""Picks the calls of a running program to check, and acts on the verdicts."""
