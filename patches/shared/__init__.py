"""The mechanisms that the patches share."""
