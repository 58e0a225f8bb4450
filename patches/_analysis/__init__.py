"""Facts about ops and graphs. Nothing here changes what a graph computes."""
