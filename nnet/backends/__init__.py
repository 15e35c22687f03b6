"""Backends run a `Program`. Importing this package loads neither LLVM nor CuPy."""
