"""The error that the command line reports in one line, and text that is safe to show."""

import importlib
import unicodedata
from typing import Any


class UserError(Exception):
    """Something that the person running a command can fix. The message names the cause."""


def extra(module: str, name: str, purpose: str) -> Any:
    """Import a library that only capsroute's extra `name` installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        packages = {"onnx": "onnx onnxscript", "heic": "pillow-heif"}.get(name, name)
        raise UserError(
            f"{purpose} needs capsroute's {name} extra: pip install {packages}"
        ) from None


def printable(text: object) -> str:
    """With control characters, and bytes that are not UTF-8, written as escapes."""
    hidden = ("Cc", "Cs", "Zl", "Zp")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in hidden else c for c in str(text))
