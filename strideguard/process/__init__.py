"""The machine: isolation, workers, ranks, devices, memory, and torch's error texts."""
