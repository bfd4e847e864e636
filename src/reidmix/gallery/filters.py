"""The camera and time filter of searches, lists and counts."""

from collections.abc import Iterable

from reidmix.errors import InputError, format_truncated_list
from reidmix.media.times import TimeLike, parse_time
from reidmix.storage.database import Transaction
from reidmix.storage.records import SightingFilter
from reidmix.storage.repositories import cameras, sightings

DATING_ADVICE = "to date a video, index that file alone with --start"
type Names = str | Iterable[str]


def parse_camera_names(names: Names) -> list[str]:
    name_list = [names] if isinstance(names, str) else list(names)
    if not all(name.strip() for name in name_list):  # as from a variable that is not set
        raise InputError("a camera's name is empty")
    return name_list


def resolve_filter(
    transaction: Transaction, camera_names: Names = (), since: TimeLike | None = None, until: TimeLike | None = None
) -> SightingFilter:
    """A date alone covers its whole day. Raise `InputError` if a time filter would omit undated sightings."""
    camera_ids = [cameras.get_camera_id(transaction, name) for name in parse_camera_names(camera_names)] or None
    since_time = None if since is None else parse_time(since).timestamp()
    until_time = None if until is None else parse_time(until, True).timestamp()
    if since_time is not None and until_time is not None and until_time < since_time:
        raise InputError("the time filter ends before it begins")
    sighting_filter = SightingFilter(camera_ids, since_time, until_time)
    if sighting_filter.has_time and (paths := sightings.list_undated_paths(transaction, camera_ids, 2)):
        raise InputError(
            f"a time filter needs dated sources, and some are not, such as {format_truncated_list(paths)}. "
            f"Choose cameras that are dated; or, {DATING_ADVICE}"
        )
    return sighting_filter
