"""Builds the emulator."""

from tests.simt.build import build

print(build())
