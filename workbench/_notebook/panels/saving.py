"""Where panels put the files that they save: the kernel's folder, under a name that is free."""

import re
import time
from itertools import count
from pathlib import Path


def free_path(subject: str, suffix: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", subject)[:60].strip("-.") or "workbench"
    stem += time.strftime("-%Y%m%d-%H%M%S")
    paths = (Path.cwd() / f"{stem}{f'-{n}' * (n > 1)}{suffix}" for n in count(1))
    return next(path for path in paths if not path.exists())
