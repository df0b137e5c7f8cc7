"""Compiling the emulator's libraries, once for each version of their sources and of torch."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from swiftguard.core import UserError

HERE = Path(__file__).parent
_DONE = ".done"
NVML_SOURCES = [HERE / "ledger.c", HERE / "nvml.c"]
# torch looks these up by name as it runs, so its import tables do not list them.
LOOKED_UP = [
    *("cuInit", "cuLaunchKernel", "cuCtxSetCurrent", "cuMemSetAccess", "cuFuncSetAttribute"),
    *("nvmlDeviceGetNvLinkRemoteDeviceType", "nvmlDeviceGetNvLinkRemotePciInfo_v2"),
    *("nvmlSystemGetCudaDriverVersion_v2", "nvmlDeviceGetGpuFabricInfoV"),
]


def find_torch(python: str) -> Path:
    code = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    torch = Path(subprocess.run([python, "-c", code], capture_output=True, text=True).stdout.strip())
    if not (torch / "lib/libtorch_cuda.so").exists():
        raise UserError(
            f"{python} has no CUDA build of torch, which the emulated card runs. It needs no GPU: on Linux, "
            "`pip install torch` from PyPI gives it."
        )
    return torch


def is_built(torch: Path) -> bool:
    return (_folder("ops", _sources_of_ops(torch)) / _DONE).exists()


def nvml() -> Path:
    """A folder with libnvidia-ml alone, which needs no torch. A process that has loaded it finds it by its name."""
    name = "libnvidia-ml.so.1"
    return _built("nvml", NVML_SOURCES, lambda folder: _compile(folder / name, f"-Wl,-soname,{name}", *NVML_SOURCES))


def cuda(torch: Path) -> Path:
    """A folder with one library that stands in for the CUDA runtime, the driver, cuBLAS and NVML."""
    sources = [*NVML_SOURCES, HERE / "cuda.c"]

    def make(folder: Path) -> None:
        libraries = [*torch.glob("lib/lib*_cuda.so"), torch / "lib/libtorch_python.so"]
        imported = _run("nm", "-D", "--undefined-only", *libraries)
        names = sorted({*re.findall(r" U (\w+)@lib(?:cudart|cublas)", imported), *LOOKED_UP})
        stubs = folder / "stubs.c"
        stubs.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names))
        headers = [*torch.parent.glob("nvidia/*/include"), *torch.parent.glob("triton/backends/nvidia/include")]
        _compile(folder / "libcuda.so.1", *(f"-I{path}" for path in headers), *sources, stubs, "-ldl")
        (folder / "libnvidia-ml.so.1").unlink(missing_ok=True)  # of a build that was interrupted
        (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
        # DeepSpeed will not be imported without a compiler's version.
        nvcc = folder / "bin/nvcc"
        nvcc.parent.mkdir(exist_ok=True)
        nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13.0.0'\n")
        nvcc.chmod(0o755)

    return _built("cuda", [*sources, torch / "version.py"], make)


def ops(torch: Path) -> Path:
    def make(folder: Path) -> None:
        flags = ["-std=c++20", f"-I{torch}/include", str(HERE / "ops.cpp"), f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
        _compile(folder / "ops.so", *flags, compiler="g++")

    return _built("ops", _sources_of_ops(torch), make) / "ops.so"


def _sources_of_ops(torch: Path) -> list[Path]:
    return [HERE / "ops.cpp", torch / "version.py"]


def _compile(library: Path, *arguments: str | Path, compiler: str = "gcc") -> None:
    _run(compiler, "-O1", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic", *arguments, "-o", library)


def _run(program: str, *arguments: str | Path) -> str:
    if shutil.which(program) is None:
        raise UserError(f"the emulated card is compiled with {program}. Install it, as by `apt install g++`.")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())
        raise UserError(f"the emulated card does not compile here: {cause}. It is known to with torch 2.14 and g++ 12.")
    return done.stdout


def _folder(name: str, sources: Sequence[Path]) -> Path:
    content = b"".join(source.read_bytes() for source in (*sources, HERE / "ledger.h", Path(__file__)))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "swiftguard" / f"{name}-{hashlib.sha256(content).hexdigest()[:8]}"


def _built(name: str, sources: Sequence[Path], make: Callable[[Path], None]) -> Path:
    folder = _folder(name, sources)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / _DONE).exists():
            make(folder)
            (folder / _DONE).touch()
    return folder
