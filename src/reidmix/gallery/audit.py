"""A gallery's audit log: one JSON line for each action. It holds ids, and no images or names of people."""

import json
import os
from datetime import datetime
from pathlib import Path

from reidmix.files import PRIVATE_FILE_MODE, attach_path_to_errors

AUDIT_LOG = "audit.log"


def append_audit_entry(gallery_directory: Path, action: str, client: str, **fields: object) -> None:
    """Append one entry. It is on disk when this returns."""
    timestamp = datetime.now().astimezone().isoformat(timespec="seconds")
    line = json.dumps({"time": timestamp, "client": client, "action": action, **fields}).encode() + b"\n"
    path = gallery_directory / AUDIT_LOG
    with (
        attach_path_to_errors(path),
        open(path, "a+b", opener=lambda name, flags: os.open(name, flags, PRIVATE_FILE_MODE)) as file,
    ):
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        is_truncated = file.read(1) not in (b"", b"\n")  # a full disk can cut an entry short
        file.write(b"\n" + line if is_truncated else line)
        file.flush()
        os.fsync(file.fileno())
