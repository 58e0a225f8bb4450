"""Shared memory, and the order of reads and writes."""
