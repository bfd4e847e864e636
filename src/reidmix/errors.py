"""Exceptions for invalid input, and helpers that format their messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class InputError(ValueError):
    """A file, setting or argument is invalid. The message names it and the cause."""


class NotFound(InputError):
    """A gallery has no sighting, person, source or camera with this id or name."""


class Conflict(InputError):
    """The gallery changed after the client read it, so the request would affect additional records."""


def format_truncated_list(items: Sequence[object], limit: int = 3, separator: str = ", ") -> str:
    """Join the first `limit` items, and append the count of the omitted ones."""
    text = separator.join(str(item) for item in items[:limit])
    return text if len(items) <= limit else f"{text} and {len(items) - limit:,} more"


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a message that suggests the closest match to `name` in `valid_names`, or else lists them."""
    choices = {choice.lower(): choice for choice in sorted(valid_names)}
    close_matches = get_close_matches(name.lower(), choices, n=1)
    if close_matches:
        return f"did you mean {choices[close_matches[0]]}?"
    return f"choose from {format_truncated_list(list(choices.values()), 60)}"
