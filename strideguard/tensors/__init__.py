"""All access to storages: trees of tensors, copies, layouts and state."""
