"""Write a file whole or not at all."""

import json
import os
import shutil
from pathlib import Path


def write_json(path: Path, document: object, *, sort_keys: bool = False) -> None:
    text = json.dumps(document, indent=2, sort_keys=sort_keys, allow_nan=False) + "\n"
    if path.exists() and not path.is_file():  # /dev/stdout or a pipe, which must not be replaced
        path.write_text(text, "utf-8")
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
