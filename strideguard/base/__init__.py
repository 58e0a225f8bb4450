"""What the patches and the harness share: edits, the record of actions, arithmetic on strides."""
