"""The version, which modules import from here: the package root imports training lazily."""

__version__ = "0.4.0"
