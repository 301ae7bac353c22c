"""A registry of attacks or defenses: the built-in ones, and the plugins that packages declare as entry points."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from zoogate.errors import InvalidInput, suggest_choices


class Registry[Member]:
    """Maps names to members. A member's module is imported on first access."""

    def __init__(self, noun: str, built_in: Mapping[str, str]) -> None:
        """Register the `built_in` members, which map names to "module:attribute", without importing them.

        Plugins use the entry point group `zoogate.<noun>s`.
        """
        self._noun = noun
        self._group = f"zoogate.{noun}s"
        self._built_in = {name: EntryPoint(name, target, self._group) for name, target in built_in.items()}
        self._loaded: dict[str, Member] = {}

    def list_names(self) -> list[str]:
        """Return the names of the built-in members, then those of the plugins, without importing any."""
        return list(self._built_in | self._find_plugins())

    def load_available(self) -> dict[str, Member]:
        """Return the members that can be imported. Without torch, for example, the gradient attacks cannot."""
        members = {}
        for name in self.list_names():
            with suppress(InvalidInput):
                members[name] = self[name]
        return members

    def __getitem__(self, name: str) -> Member:
        """Return the member `name`, which is imported on first use.

        Raise InvalidInput, not KeyError, if it is unknown or fails to import.
        """
        if name not in self._loaded:
            self._loaded[name] = self._load_member(name)
        return self._loaded[name]

    def _load_member(self, name: str) -> Member:
        """Import the member `name`; a built-in one hides a plugin.

        Raise InvalidInput if it is unknown or fails to import.
        """
        entry_point = self._built_in.get(name) or self._find_plugins().get(name)
        if entry_point is None:
            raise InvalidInput(
                f"there is no {self._noun} {name!r}.",
                code=f"unknown_{self._noun}",
                parameter=self._noun,
                value=name,
                hint=suggest_choices(name, self.list_names()),
            )
        try:
            member: Member = entry_point.load()
        except (ImportError, AttributeError) as error:
            raise InvalidInput(
                f"the {self._noun} {name!r} cannot be imported: {error}.",
                code="import_failed",
                parameter=self._noun,
                value=name,
                hint="Install the missing module, or reinstall its package.",
            ) from None
        return member

    def _find_plugins(self) -> dict[str, EntryPoint]:
        """Return the entry points that installed packages declare for this registry, by name."""
        return _scan_entry_points(self._group, tuple(sys.path))


@cache
def _scan_entry_points(group: str, search_path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """Return the entry points of `group` by name. The scan is slow, so it is cached for each `search_path`."""
    return {entry_point.name: entry_point for entry_point in entry_points(group=group)}
