"""The CUDA backend: generated kernels and cuBLAS, replayed as graphs. Only `device` calls NVIDIA's software."""
