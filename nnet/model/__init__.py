"""Networks: config lines, descriptors, model files, edits, info, and which frames each node needs."""
