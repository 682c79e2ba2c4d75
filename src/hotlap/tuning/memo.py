"""Keeps what took a while to find out, for the next process. Losing a memo costs only that time."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from hotlap.errors import HotlapError
from hotlap.files import cache_folder, write_atomically

log = logging.getLogger("hotlap")

VERSION = 1


class Memo:
    def __init__(self, kind: str, *key: object) -> None:
        digest = hashlib.sha256(json.dumps(key, default=str).encode()).hexdigest()[:24]
        self.path: Path = cache_folder() / kind / f"{digest}.json"

    def read(self) -> dict[str, Any]:
        """Empty if it is missing, damaged or of another version."""
        try:
            stored = json.loads(self.path.read_bytes())
            return dict(stored["data"]) if stored["version"] == VERSION else {}
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def write(self, data: dict[str, Any]) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, json.dumps({"version": VERSION, "data": data}).encode())
        except (OSError, HotlapError) as error:
            log.warning("hotlap will tune again next time (%s): set HOTLAP_CACHE_DIR to a folder of yours", error)
