"""Measurements. Each module is a command that prints tables for the docs."""
