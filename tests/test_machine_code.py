"""What nvcc makes of the kernels. The emulator cannot see spills or split vector accesses."""

import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.commands import ROOT

pytestmark = pytest.mark.tooling

SOURCES = sorted(p.name for p in ROOT.glob("csrc/cuda/*.cu") if "__global__" in p.read_text())


def tool(name):
    folders = [os.environ["PATH"], str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))]
    if triton := find_spec("triton"):
        folders.append(str(Path(triton.origin).parent / "backends" / "nvidia" / "bin"))
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(f"needs {name}")


def disassemble(source, architecture, folder):
    """Each kernel's SASS by its name."""
    binary = folder / "kernels.cubin"
    flags = ["-std=c++17", "-O3", f"-I{ROOT / 'csrc'}", f"-arch={architecture}", "-cubin"]
    strict = "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror"
    subprocess.run([tool("nvcc"), *flags, strict, source, "-o", binary], check=True)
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
    kernels = disassemble(ROOT / "csrc" / "cuda" / source, architecture, tmp_path)
    assert kernels
    for name, sass in kernels.items():
        assert not accesses(sass, "LDL") and not accesses(sass, "STL"), name
        assert not re.search(r"\b(ATOM|ATOMG|ATOMS|RED)\b", sass), name
        if "combine" in name:
            continue
        # A vector is 128 bits of the wider tensor, so 64 of a 16-bit one beside float32.
        kernel, x, y = re.search(r"(\w+)<(?:[\w:]+<)?([\w:]+), ([\w:]+)", name).groups()
        forward = "forward<" in name.lower()
        x_bits = 128 if x == y else 64
        read = [x_bits] if forward else [x_bits, 128]
        if kernel not in ("reduce", "apply"):
            assert set(read) <= set(accesses(sass, "LDGSTS")), name
        else:  # several loads are in flight
            for bits in read:
                assert accesses(sass, "LDG").count(bits) >= 4 * read.count(bits), name
        if kernel != "reduce":
            stores = 4 if kernel in ("read_once", "apply") else 1
            assert accesses(sass, "STG").count(128 if forward else x_bits) >= stores, name
