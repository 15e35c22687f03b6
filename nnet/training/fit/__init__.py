"""A whole training run in one process, which can be stopped at any moment and taken up again."""
