"""Cache keys and demos."""
