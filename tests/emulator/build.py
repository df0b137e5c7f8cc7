"""Compiling the emulator's libraries, once for each version of their sources and of torch."""

import hashlib
import re
import subprocess
from pathlib import Path

from examples.tiny import rig

HERE = Path(__file__).parent
NVML_SOURCES = [HERE / "ledger.c", HERE / "nvml.c"]
# torch looks these up by name as it runs, so its import tables do not list them.
LOOKED_UP = [
    *("cuInit", "cuLaunchKernel", "cuCtxSetCurrent", "cuMemSetAccess", "cuFuncSetAttribute"),
    *("nvmlDeviceGetNvLinkRemoteDeviceType", "nvmlDeviceGetNvLinkRemotePciInfo_v2"),
    *("nvmlSystemGetCudaDriverVersion_v2", "nvmlDeviceGetGpuFabricInfoV"),
]


def find_torch(python):
    code = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    torch = Path(subprocess.run([python, "-c", code], capture_output=True, text=True).stdout.strip())
    if not (torch / "lib/libtorch_cuda.so").exists():
        raise RuntimeError(f"{python} has no CUDA build of torch")
    return torch


def nvml():
    """A folder with libnvidia-ml alone, which needs no torch."""
    return _built("nvml", NVML_SOURCES, lambda folder: _compile(folder / "libnvidia-ml.so.1", *NVML_SOURCES))


def cuda(torch):
    """A folder with one library that stands in for the CUDA runtime, the driver, cuBLAS and NVML."""
    sources = [*NVML_SOURCES, HERE / "cuda.c"]

    def make(folder):
        libraries = [*torch.glob("lib/lib*_cuda.so"), torch / "lib/libtorch_python.so"]
        imported = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
        names = sorted({*re.findall(r" U (\w+)@lib(?:cudart|cublas)", imported), *LOOKED_UP})
        stubs = folder / "stubs.c"
        stubs.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names))
        headers = [*torch.parent.glob("nvidia/*/include"), *torch.parent.glob("triton/backends/nvidia/include")]
        _compile(folder / "libcuda.so.1", *(f"-I{path}" for path in headers), *sources, stubs, "-ldl")
        (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
        # DeepSpeed will not be imported without a compiler's version.
        nvcc = folder / "bin/nvcc"
        nvcc.parent.mkdir()
        nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13.0.0'\n")
        nvcc.chmod(0o755)

    return _built("cuda", [*sources, torch / "version.py"], make)


def ops(torch):
    def make(folder):
        flags = ["-std=c++20", f"-I{torch}/include", HERE / "ops.cpp", f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
        _compile(folder / "ops.so", *flags, compiler="g++")

    return _built("ops", [HERE / "ops.cpp", torch / "version.py"], make) / "ops.so"


def _compile(library, *arguments, compiler="gcc"):
    flags = ["-O1", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic"]
    subprocess.run([compiler, *flags, *arguments, "-o", library], check=True)


def _built(name, sources, make):
    content = b"".join(source.read_bytes() for source in (*sources, HERE / "ledger.h", Path(__file__)))
    return rig.built_once(f"emulator/{name}-{hashlib.sha256(content).hexdigest()[:8]}", make)
