"""The device seam: every call to the CUDA driver, CuPy, NVRTC, cuBLAS and NCCL. Tests put an emulation there."""
