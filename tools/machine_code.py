"""What nvcc makes of the CUDA kernels: their SASS and their registers."""

import functools
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from fastnorm import _native

ROOT = Path(__file__).resolve().parents[1]
CSRC = ROOT / "csrc"
SOURCES = sorted(p for p in CSRC.glob("cuda/*.cu") if "__launch_bounds__" in p.read_text())


class MissingToolError(ValueError):
    pass


def _tool(name: str) -> str:
    folders = [os.environ["PATH"], str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))]
    if (triton := find_spec("triton")) and triton.origin:
        folders.append(str(Path(triton.origin).parent / "backends" / "nvidia" / "bin"))
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise MissingToolError(f"needs {name}")


def is_built(architecture: str) -> bool:
    """Whether the library in use has just this architecture."""
    return _native.build.get("cuda", {}).get("machine_code") == [int(architecture[3:])]


def binary(source: Path, architecture: str) -> Path:
    """That library, or else the source compiled into build/, unless it is there already."""
    if is_built(architecture):
        return _native.folder / "cuda.so"
    target = ROOT / "build" / architecture / f"{source.stem}.cubin"
    newest = max(path.stat().st_mtime for path in CSRC.glob("c[ou]*/*"))
    if not target.exists() or target.stat().st_mtime < newest:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}.cubin")
        flags = ["-std=c++17", "-O3", f"-I{CSRC}", f"-arch={architecture}", "-cubin"]
        subprocess.run([_tool("nvcc"), *flags, source, "-o", partial], check=True)
        partial.replace(target)
    return target


@functools.cache
def _dump(path: Path, option: str) -> str:
    environment = os.environ | {"NVDISASM_PATH": str(Path(_tool("nvdisasm")).parent)}
    listing = subprocess.check_output(
        [_tool("cuobjdump"), option, path], text=True, env=environment
    )
    return subprocess.check_output([_tool("c++filt")], input=listing, text=True)


def sass(source: Path, architecture: str) -> dict[str, str]:
    """Each of the source's kernels by its name."""
    parts = _dump(binary(source, architecture), "-sass").split("Function : ")[1:]
    kernels = (part.partition("\n") for part in parts)
    return {name: code for name, _, code in kernels if f"cuda::{source.stem}::" in name}


@functools.cache
def registers(architecture: str) -> dict[str, int]:
    """Per thread, by the kernel's name without its parameters."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        paths = set(pool.map(lambda source: binary(source, architecture), SOURCES))
    text = "".join(_dump(path, "-res-usage") for path in paths)
    found = re.findall(r"Function (?:void )?([^(\n]*).*\n\s*REG:(\d+)", text)
    return {name: int(count) for name, count in found}
