"""Built-in ops whose traced strides are not those of eager."""
