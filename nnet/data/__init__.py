"""Training examples and features."""
