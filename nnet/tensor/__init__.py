"""Patterns, the expression language, and the `Program` that backends run."""
