"""Telling the user's files from those of libraries."""

import os
import sysconfig
from functools import lru_cache

OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
STANDARD = sysconfig.get_path("stdlib") + os.sep


@lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    if filename.startswith(OURS):
        return os.path.basename(filename).startswith("demo")
    installed = "site-packages" in filename or "dist-packages" in filename
    return not (installed or filename.startswith((STANDARD, "<frozen")))
