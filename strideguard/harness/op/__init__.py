"""`check_op`."""
