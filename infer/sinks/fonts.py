"""Finding a font that has a label's glyphs."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path

from PIL import ImageFont

from dnnpipe.utils.logging import logger

Font = ImageFont.FreeTypeFont

_BUILT_IN = ""
_PROBE_SIZE = 24
_USER_DIRECTORIES = (".fonts", "Library/Fonts", "AppData/Local/Microsoft/Windows/Fonts")
_SYSTEM_DIRECTORIES = (
    "/usr/share/fonts",
    "/usr/local/share/fonts",
    "/Library/Fonts",
    "/System/Library/Fonts",
)
_MISSING_CHARACTER = "\U0010fffd"


def split_by_font(text: str, size: int) -> list[tuple[str, Font]]:
    """The text in segments, each with its font. A character that no font has is escaped."""
    return [(segment, _load_font(file, size)) for segment, file in _split_by_font_file(text)]


@lru_cache(4096)
def _split_by_font_file(text: str) -> list[tuple[str, str]]:
    common_file = next(
        (
            file
            for file in _iterate_font_files()
            if all(_has_glyph(file, character) for character in text)
        ),
        None,
    )
    if common_file is not None:  # In one segment, joined scripts keep their shapes and order.
        return [(text, common_file)]
    segments = []
    for file, characters in groupby(text, _find_font_file):
        segment = "".join(characters)
        segments.append((segment, file) if file is not None else (ascii(segment)[1:-1], _BUILT_IN))
        if file is None:
            logger.warning(
                f"no font here has '{segment}'; install one, such as Noto, to have it drawn"
            )
    return segments


@cache
def _find_font_file(character: str) -> str | None:
    return next((file for file in _iterate_font_files() if _has_glyph(file, character)), None)


@cache
def _has_glyph(file: str, character: str) -> bool:
    """A font draws every missing glyph as the same box."""
    with suppress(OSError, ValueError):  # A font that is damaged, or has no outlines.
        font = _load_font(file, _PROBE_SIZE)
        is_variation_selector = "\ufe00" <= character <= "\ufe0f"
        if unicodedata.category(character) in ("Zs", "Cf") or is_variation_selector:  # Invisible.
            return character == " " or file != _BUILT_IN
        mask = font.getmask(character)
        return mask.getbbox() is not None and bytes(mask) != bytes(font.getmask(_MISSING_CHARACTER))
    return False


@lru_cache(32)
def _load_font(file: str, size: int) -> Font:
    font = ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
    assert isinstance(font, Font)
    return font


def _iterate_font_files() -> Iterator[str]:
    yield _BUILT_IN
    yield from find_installed_fonts()


@cache
def find_installed_fonts() -> list[str]:
    """Plain sans-serif faces first."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (it never raises)
    directories = [
        Path(os.environ.get("XDG_DATA_HOME") or home / ".local/share", "fonts"),
        *(home / name for name in _USER_DIRECTORIES),
        *map(Path, _SYSTEM_DIRECTORIES),
        Path(os.environ.get("WINDIR", "C:/Windows"), "Fonts"),
    ]
    files = [file for directory in directories for file in directory.rglob("*.[toTO][tT][fcFC]")]

    def rank_font(file: Path) -> tuple[bool, bool, int, str]:
        name = file.stem.lower()
        is_styled = any(word in name for word in ("bold", "ital", "obli", "thin", "light", "mono"))
        return is_styled, "sans" not in name, len(name), name

    # Last-resort fonts have a box of their own for each script.
    return [str(f) for f in sorted(files, key=rank_font) if "lastresort" not in f.stem.lower()]
