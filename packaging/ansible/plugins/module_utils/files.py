"""Reads and replaces the files that the modules own."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule


def read(path: Path) -> str | None:
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except FileNotFoundError:
        return None


def replace(module: AnsibleModule, path: Path, text: str) -> None:
    """Replaces the file atomically: a reader, or a crash, finds the old text or the new one."""
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    module.add_cleanup_file(name)
    with os.fdopen(descriptor, "wb") as file:
        file.write(text.encode(errors="surrogateescape"))
        file.flush()
        os.fsync(descriptor)
    is_new = not path.exists()
    module.atomic_move(name, str(path))
    if is_new:
        path.chmod(0o644)


def diff(path: Path, before: str | None, after: str) -> dict[str, str]:
    return {
        "before_header": str(path),
        "before": (before or "").encode(errors="replace").decode(),
        "after_header": str(path),
        "after": after,
    }
