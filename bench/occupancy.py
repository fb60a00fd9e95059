"""How many of a launch's blocks a multiprocessor holds, and how many bytes they have in flight."""

import math
from typing import NamedTuple

from tests.simt import ARCHITECTURES, Launch

_REGISTERS = 65536
_RESERVED_SHARED_BYTES = 1024  # per block, from sm_80 on

# Threads and blocks per multiprocessor, from the table of compute capabilities in NVIDIA's guide.
_RESIDENT = {
    "sm_75": (1024, 16),
    "sm_80": (2048, 32),
    "sm_86": (1536, 16),
    "sm_89": (1536, 24),
    "sm_90": (2048, 32),
    "sm_100": (2048, 32),
    "sm_120": (1536, 24),
}


class Occupancy(NamedTuple):
    registers: int  # per thread
    blocks: int  # per multiprocessor
    share: float  # of its threads
    waves: float
    bytes_in_flight: int  # per multiprocessor, when all of its blocks are loading


def _loaded_at_once(launch: Launch) -> int:
    """Copies are counted. Loads into registers follow GlobalSource::kBatch, at their fewest."""
    if launch.copied_at_once:
        return launch.copied_at_once
    plain_backward = "Backward" in launch.kernel and "false" in launch.kernel
    return launch.threads * (96 if plain_backward else 64)


def occupancy(launch: Launch, registers: int, architecture: str) -> Occupancy:
    device, (most_threads, most_blocks) = ARCHITECTURES[architecture], _RESIDENT[architecture]
    shared = launch.shared_bytes + _RESERVED_SHARED_BYTES * (architecture != "sm_75")
    blocks = min(
        _REGISTERS // (math.ceil(registers / 8) * 8 * launch.threads),
        device.shared_per_multiprocessor // max(shared, 1),
        most_threads // launch.threads,
        most_blocks,
    )
    waves = launch.blocks / (blocks * device.multiprocessors)
    in_flight = round(blocks * min(waves, 1) * _loaded_at_once(launch))
    return Occupancy(registers, blocks, blocks * launch.threads / most_threads, waves, in_flight)
