"""Sees a program's calls, and judges none."""
