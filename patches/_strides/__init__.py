"""Arithmetic on sizes and strides that may be symbolic. Nothing here adds a guard."""
