"""Loads shared libraries."""

import os
import sys
from pathlib import Path
from typing import Any

from ort_bridge.errors import ProviderUnavailableError

# LOAD_LIBRARY_SEARCH_DEFAULT_DIRS: Python's folder, System32, and those of `os.add_dll_directory`.
# The working folder and PATH are not among them.
_SAFE_FOLDERS = 0x1000
_OWN_FOLDER = 0x100  # LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR


def load_library(path: Path) -> Any:
    """It is never unloaded, so that its function pointers outlive any Python object."""
    import ctypes

    if sys.platform == "win32":
        # To a name without a dot, Windows adds ".dll", and so would load a file never checked.
        name = os.path.abspath(path) + ("" if "." in path.name else ".")
        return ctypes.CDLL(name, winmode=_SAFE_FOLDERS | _OWN_FOLDER)
    else:
        return ctypes.CDLL(str(path), os.RTLD_NOW | os.RTLD_LOCAL | os.RTLD_NODELETE)


def path_for_onnxruntime(library: str | Path) -> str:
    """On Windows it fails on a plugin's path that the code page cannot spell. The short one can."""
    path = str(library)
    if sys.platform == "win32" and not _fits_code_page(path):
        import ctypes

        short = ctypes.create_unicode_buffer(1 << 15)
        if ctypes.WinDLL("kernel32").GetShortPathNameW(path, short, len(short)):
            path = short.value
        if not _fits_code_page(path):
            raise ProviderUnavailableError(
                f"onnxruntime cannot load {library}: the system's code page lacks some of those "
                "letters, and the file has no short name. Put it under a path of ASCII letters."
            )
    return path


def _fits_code_page(text: str) -> bool:
    return text.encode("mbcs", "ignore").decode("mbcs") == text


def windows_finds(name: str) -> bool:
    """Whether a DLL of this name is in the process, or loads from one of the safe folders."""
    import ctypes

    try:
        ctypes.CDLL(name, winmode=_SAFE_FOLDERS)
    except OSError:
        return False
    return True
