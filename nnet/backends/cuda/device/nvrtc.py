"""Compiles CUDA C. Unlike CuPy's RawKernel, this needs no card and no headers."""

from cupy_backends.cuda.libs import nvrtc

from nnet.backends.cuda.device.errors import GpuError


class Compiler:
    def __init__(self, capability: int) -> None:
        """`capability` is 90 for sm_90."""
        older = [known for known in nvrtc.getSupportedArchs() if known <= capability]
        if not older:
            raise GpuError(f"compute capability {capability / 10} is too old for this version of CUDA")
        # A card newer than NVRTC gets PTX, which the driver finishes.
        self._is_native = capability in older
        architecture = f"{'sm' if self._is_native else 'compute'}_{max(older)}"
        # Fused multiply-adds would let a recomputed value differ from itself, and make x - x other than 0.
        self._options = [f"--gpu-architecture={architecture}", "--fmad=false"]
        self.target = f"NVRTC {nvrtc.getVersion()} {' '.join(self._options)}"

    def compile(self, source: str) -> bytes:
        program = nvrtc.createProgram(source, "kernels.cu", [], [])
        try:
            nvrtc.compileProgram(program, self._options)
            # CuPy drops the last byte, which is a zero.
            return bytes(nvrtc.getCUBIN(program) if self._is_native else nvrtc.getPTX(program)) + b"\0"
        except nvrtc.NVRTCError as error:
            raise GpuError(f"NVRTC failed: {error}: {nvrtc.getProgramLog(program)}") from None
        finally:
            nvrtc.destroyProgram(program)
