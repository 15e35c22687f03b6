"""The device seam: every call to the CUDA driver, CuPy, NVRTC and cuBLAS. Tests put an emulation in its place."""
