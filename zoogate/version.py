"""The version of the installed package."""

from functools import cache
from importlib.metadata import version


@cache
def get_version() -> str:
    """Return zoogate's version. It is cached, since each lookup parses the package metadata with its README."""
    return version("zoogate")
