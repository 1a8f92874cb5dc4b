"""Select fonts that cover the user-supplied text in plots, and wrap that text to the plot's width."""

import contextlib
import textwrap
import unicodedata
from collections.abc import Iterable

from matplotlib import font_manager

_DEFAULT_FAMILY = "DejaVu Sans"  # comes with matplotlib
_LINE_WIDTH = 54  # the plot's width, in lowercase Latin characters
_MAX_LINES = 6


class FontSelection:
    """The installed font `families` that cover `texts`. `missing` holds the characters that no installed font has."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.families = [_DEFAULT_FAMILY]
        self.missing = {char for text in texts for char in text if char.isprintable()}
        self.missing -= self._find_covered_characters(font_manager.findfont(_DEFAULT_FAMILY))
        for file in sorted(font_manager.findSystemFonts()) if self.missing else ():
            with contextlib.suppress(OSError, RuntimeError, NotImplementedError):  # e.g. a bitmap font
                if covered := self._find_covered_characters(file):
                    font_manager.fontManager.addfont(file)
                    self.families.append(font_manager.get_font(file).family_name)
                    self.missing -= covered

    def to_browser_fonts(self) -> FontSelection:
        """Return a selection with no missing characters, for SVG text that the browser renders with its own fonts."""
        selection = FontSelection([])
        selection.families = [*self.families, "sans-serif"]
        return selection

    def wrap_text(self, text: str, fallback: str = "") -> str:
        """Return `text` wrapped to the plot's width, or `fallback` if a character of it is in no installed font."""
        text = fallback if self.missing & set(text) else "".join(char if char.isprintable() else " " for char in text)
        if not text:
            return ""
        width = sum(2 if unicodedata.east_asian_width(char) in "WF" else 1.25 if char.isupper() else 1 for char in text)
        return textwrap.fill(text, int(_LINE_WIDTH * len(text) / width), max_lines=_MAX_LINES, placeholder="…")

    def _find_covered_characters(self, file: str) -> set[str]:
        font = font_manager.get_font(file)
        return {char for char in self.missing if font.get_char_index(ord(char))}
