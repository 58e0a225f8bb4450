"""The runners of a function, a graph and an op, with their random numbers and collectives."""
