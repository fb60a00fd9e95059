"""What nvcc makes of the kernels. The emulator cannot see spills or split vector accesses."""

import re

import pytest

from tools import machine_code

pytestmark = pytest.mark.tooling


def accesses(sass, kind):
    """The widths in bits of the instructions of a kind."""
    suffixes = re.findall(rf"\b{kind}((?:\.\w+)*) ", sass)
    return [int(m[1]) if (m := re.search(r"\.[US]?(128|64|16|8)\b", s)) else 32 for s in suffixes]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("source", machine_code.SOURCES, ids=lambda path: path.name)
def test_kernels_move_whole_vectors_and_use_no_local_memory(source, architecture):
    family = source.stem
    try:
        kernels = machine_code.sass(source, architecture)
    except machine_code.MissingToolError as error:
        pytest.skip(str(error))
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
