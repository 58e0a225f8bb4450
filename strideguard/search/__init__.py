"""The two searches for layout faults: over the operators of torch, and over random programs."""
