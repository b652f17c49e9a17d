"""Writes files so that a failure loses nothing."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path


def write_together(contents: Mapping[Path, bytes]) -> None:
    """No file is replaced until all are on the disk. Links are followed, and modes are kept."""
    scratches: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            if path.exists() and not path.is_file():
                path.write_bytes(content)  # A pipe or a device takes it, and a folder refuses.
                continue
            real = Path(os.path.realpath(path))
            scratches[path] = real.with_name(f".{real.name[:50]}.{secrets.token_hex(4)}.partial")
            with scratches[path].open("xb") as file:
                if real.exists():
                    shutil.copymode(real, scratches[path])
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, scratch in scratches.items():
            scratch.replace(os.path.realpath(path))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        for scratch in scratches.values():
            if scratch.exists():
                scratch.unlink()
