"""The one verdict on whether two results are equal."""
