"""Starts hotlap's own small processes, under names that tell people in `ps` and nvidia-smi what they are."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_BYTECODE = ("PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE")


def start(name: str, arguments: Sequence[str], variables: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
    """A Python with the standard library alone. Its own session keeps it out of reach of Ctrl-C and Ctrl-Z."""
    inherited = {key: value for key, value in os.environ.items() if key in _BYTECODE or not key.startswith("PYTHON")}
    # Python finds its library from argv[0], unless PYTHONHOME says where it is.
    home = f"{sys.base_prefix}:{sys.base_exec_prefix}"
    return subprocess.Popen(
        [name, "-S", "-P", *arguments],
        executable=sys.executable,
        env={**inherited, "PYTHONHOME": home, **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        **options,
    )
