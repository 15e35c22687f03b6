"""A whole training run, which can be stopped at any moment and taken up again."""
