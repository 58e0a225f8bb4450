"""Copies that only set strides right: they are put in a trace, and taken out where they can be."""
