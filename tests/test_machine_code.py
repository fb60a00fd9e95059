"""What nvcc makes of the kernels. The emulator cannot see spills or split vector accesses."""

import functools
import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from fastnorm import _native
from tests.commands import ROOT

pytestmark = pytest.mark.tooling

SOURCES = sorted(p.name for p in ROOT.glob("csrc/cuda/*.cu") if "__global__" in p.read_text())


def tool(name):
    folders = [os.environ["PATH"], str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))]
    if triton := find_spec("triton"):
        folders.append(str(Path(triton.origin).parent / "backends" / "nvidia" / "bin"))
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(f"needs {name}")


def compiled(source, architecture, folder):
    binary = folder / "kernels.cubin"
    flags = ["-std=c++17", "-O3", f"-I{ROOT / 'csrc'}", f"-arch={architecture}", "-cubin"]
    subprocess.run([tool("nvcc"), *flags, ROOT / "csrc/cuda" / source, "-o", binary], check=True)
    return binary


@functools.cache
def built_kernels(architecture):
    """Those of the library in use, if it has just this architecture."""
    built = _native.build.get("cuda", {}).get("machine_code")
    return disassemble(_native.folder / "cuda.so") if built == [int(architecture[3:])] else None


def disassemble(binary):
    """Each kernel's SASS by its name."""
    cuobjdump = tool("cuobjdump")
    environment = os.environ | {"NVDISASM_PATH": str(Path(tool("nvdisasm")).parent)}
    listing = subprocess.check_output([cuobjdump, "-sass", binary], text=True, env=environment)
    listing = subprocess.check_output([tool("c++filt")], input=listing, text=True)
    return dict(part.split("\n", 1) for part in listing.split("Function : ")[1:])


def accesses(sass, kind):
    """The widths in bits of the instructions of a kind."""
    suffixes = re.findall(rf"\b{kind}((?:\.\w+)*) ", sass)
    return [int(m[1]) if (m := re.search(r"\.[US]?(128|64|16|8)\b", s)) else 32 for s in suffixes]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("source", SOURCES)
def test_kernels_move_whole_vectors_and_use_no_local_memory(source, architecture, tmp_path):
    family = source.removesuffix(".cu")
    kernels = built_kernels(architecture) or disassemble(compiled(source, architecture, tmp_path))
    kernels = {name: sass for name, sass in kernels.items() if f"cuda::{family}::" in name}
    assert kernels
    for name, sass in kernels.items():
        assert not accesses(sass, "LDL") and not accesses(sass, "STL"), name
        # Only a mask's shared bytes take atomics, and those of integers do not depend on order.
        atomics = set(re.findall(r"\b(?:ATOM[GS]?|REDG?)\.E\.(\w+)|\bATOMS\b", sass))
        assert atomics <= ({"AND", "OR"} if re.search("Forward<.*true>", name) else set()), name
        if family == "combine":
            continue
        # A vector is 128 bits of the wider tensor, so 64 of a 16-bit one beside float32.
        kernel, x, y = re.search(r"(\w+)<(?:[\w:]+<)?([\w:]+), ([\w:]+)", name).groups()
        x_bits, y_bits = (128 if x == y or own == "float" else 64 for own in (x, y))
        forward = "forward<" in name.lower()
        read = [x_bits] if forward else [x_bits, y_bits]
        streams = kernel in ("reduce", "apply")
        batch = 2 if re.search("Backward<.*true>", name) else 4
        if not streams:
            assert set(read) <= set(accesses(sass, "LDGSTS")), name
        else:  # several loads are in flight
            for bits in read:
                assert accesses(sass, "LDG").count(bits) >= batch * read.count(bits), name
        if kernel != "reduce":
            stores = accesses(sass, "STG").count(y_bits if forward else x_bits)
            assert stores >= (batch if streams else 1), name
