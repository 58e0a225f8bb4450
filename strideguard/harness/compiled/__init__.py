"""`check`, and the blame for what it finds."""
