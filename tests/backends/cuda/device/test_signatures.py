"""The ctypes declarations and constants, against NVIDIA's headers."""

import ctypes
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from nnet.backends.cuda.device import cublas, driver

# The headers come with a full CUDA installation, as on a machine with a card. They need no card themselves.
pytestmark = pytest.mark.gpu

HANDLES = ("cublasHandle_t", "cudaStream_t", "CUcontext")
ENUMERATIONS = "cublasOperation_t cudaDataType cublasComputeType_t cublasGemmAlgo_t cublasStatus_t CUresult"
C_TYPES = {
    **dict.fromkeys(["int", "CUdevice", "CUdevice_attribute", *ENUMERATIONS.split()], ctypes.c_int),
    **dict.fromkeys(["void*", *HANDLES], ctypes.c_void_p),
    "char*": ctypes.c_char_p,
    "long long int": ctypes.c_longlong,
    "size_t": ctypes.c_size_t,
    "unsigned int": ctypes.c_uint,
}


def header(name):
    wheels = find_spec("nvidia")
    folders = [Path(folder, "cu13") for folder in (wheels.submodule_search_locations if wheels else [])]
    for folder in [*folders, Path("/usr/local/cuda")]:
        if (path := folder / "include" / name).exists():
            return re.sub(r"/\*.*?\*/", "", path.read_text(errors="replace"), flags=re.DOTALL)
    pytest.skip(f"{name} is not installed")


def c_type(parameter):
    name = re.sub(r"\bconst\b|\w+\s*$", "", parameter)
    name = " ".join(name.split()).replace(" *", "*")
    return C_TYPES[name] if name in C_TYPES else ctypes.POINTER(C_TYPES[name.removesuffix("*")])


@pytest.mark.parametrize(("module", "file"), [(driver, "cuda.h"), (cublas, "cublas_api.h")], ids=["driver", "cublas"])
def test_functions(module, file):
    text = header(file)
    # The driver's header declares a function under a plain name, which it defines as that of the newest version.
    plain_names = {new: plain for plain, new in re.findall(r"#define\s+(cu\w+)\s+(cu\w+_v2)\b", text)}
    for name, argument_types in module.SIGNATURES.items():
        assert name not in plain_names.values(), f"{name} has a newer version"
        parameters = re.search(rf"API\s+{plain_names.get(name, name)}\((.*?)\);", text, re.DOTALL)[1]
        assert argument_types == list(map(c_type, parameters.split(","))), name


@pytest.mark.parametrize(
    ("module", "prefix", "file"),
    [(driver, "CU_", "cuda.h"), (cublas, "CUBLAS_", "cublas_api.h"), (cublas, "CUDA_", "library_types.h")],
    ids=["driver", "cublas", "types"],
)
def test_constants(module, prefix, file):
    ours = {name: value for name, value in vars(module).items() if name.startswith(prefix)}
    theirs = dict(re.findall(r"(\w+)\s*=\s*(-?\d+)\b", header(file)))
    assert ours
    assert ours == {name: int(theirs[name]) for name in ours}
