"""The Python API: a thin layer that checks its arguments and calls what the programs call."""
