"""The functions of torch that several patches need, each wrapped once to take rules."""
