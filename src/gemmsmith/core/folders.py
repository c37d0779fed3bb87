"""Where compiled kernels and tuning results are kept."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """One part of the cache, which may not exist yet; see `make_private`. None for a user with no home."""
    import platformdirs

    try:
        root = os.environ.get("GEMMSMITH_CACHE_DIR", "").strip() or platformdirs.user_cache_dir("gemmsmith")
        return Path(root).expanduser() / name
    except RuntimeError:
        return None


def make_private(folder: Path) -> bool:
    """Create `folder` if need be, and say whether only this user can write to it, as code needs."""
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.stat()
    except OSError:
        return False
    if sys.platform == "win32":  # a user's own folders are private there, by lists that `stat` does not show
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022
