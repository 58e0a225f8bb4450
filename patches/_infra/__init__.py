"""What every patch is made with: edits, the record of actions, cache keys and demos."""
