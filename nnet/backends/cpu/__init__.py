"""The CPU backend: kernels printed as vector LLVM IR, and run by a pool of threads."""
