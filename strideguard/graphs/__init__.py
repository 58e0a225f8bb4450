"""Facts about FX graphs, and rewrites of them."""
