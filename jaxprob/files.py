"""Reading a file whole, and replacing one whole."""

import os
import uuid
from pathlib import Path

from jaxprob.errors import InputError, suggest


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        others = [other.name for other in path.parent.glob(f"*{path.suffix}")] if not path.exists() else []
        raise InputError(f"Cannot read {path}: {error.strerror}. {suggest(path.name, others) * bool(others)}") from None


def write_atomically(path: Path, content: bytes, scratch: Path | None = None) -> None:
    """Whenever the process stops, the file is the old one or the new. `scratch` is a folder on the same disk."""
    temporary = (scratch or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)
