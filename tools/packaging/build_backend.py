"""setuptools' build backend, made to use the torch that is already installed.

An isolated build would otherwise download gigabytes, and perhaps a torch for another CUDA version.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def _path_without_isolation() -> list[str]:
    # pip isolates a build through these variables, and keeps the interpreter.
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {name: value for name, value in os.environ.items() if name not in hiding}
    command = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.path[1:]))"]
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return list(json.loads(output.stdout.splitlines()[-1]))


if find_spec("torch") is None:
    sys.path.extend(entry for entry in _path_without_isolation() if entry not in sys.path)


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if find_spec("torch") else ["torch>=2.11"]


get_requires_for_build_editable = get_requires_for_build_wheel
get_requires_for_build_sdist = get_requires_for_build_wheel
