"""xconfig: one line for each layer, expanded into the config lines of its components and nodes."""
