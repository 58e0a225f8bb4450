"""`check`, `check_op` and `explain`."""
