"""Which patches are wanted, and when they are applied."""
