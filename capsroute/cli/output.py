"""What commands print. Users' names are shown as text, whatever they hold."""

import sys
from typing import Any

from rich.console import Console
from rich.text import Text

from ..errors import printable


class PlainConsole(Console):
    def __init__(self, stderr: bool, quiet: bool) -> None:
        super().__init__(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def tell(message: object) -> None:
    """One line on standard error."""
    print(f"capsroute: {printable(message)}", file=sys.stderr)
