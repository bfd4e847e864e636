"""Detecting a misspelled camera name, which would leave the real camera without its privacy masks."""

import re
from difflib import get_close_matches

from reidmix.errors import InputError, format_truncated_list
from reidmix.progress import log
from reidmix.storage.database import Transaction
from reidmix.storage.repositories import cameras

_MIN_SIMILARITY = 0.7


def validate_new_name(transaction: Transaction, name: str) -> None:
    """Raise `InputError` if `name` resembles a camera with footage. Names that differ only in digits do not."""
    if cameras.find_camera_id(transaction, name):
        return
    names = {
        other.casefold(): other
        for other in cameras.list_names_with_footage(transaction)
        if _strip_digits(other) != _strip_digits(name)
    }
    if matches := get_close_matches(name.casefold(), names, 1, _MIN_SIMILARITY):
        raise InputError(
            f"{transaction.directory}: has no camera {name!r}; did you mean {names[matches[0]]}? "
            "If it is another camera, add --new"
        )


def warn_of_unused_masks(transaction: Transaction, live_camera: str | None = None) -> None:
    """Warn if a camera has privacy masks but no footage. With `live_camera`, only if that one has no masks."""
    if not (masked_names := cameras.list_masked_names(transaction)):
        return
    if live_camera and live_camera.casefold() in map(str.casefold, masked_names):
        return
    names_with_footage = cameras.list_names_with_footage(transaction)
    unmasked_names = [live_camera] if live_camera else sorted(set(names_with_footage) - set(masked_names))
    for name in sorted(set(masked_names) - set(names_with_footage)):
        advice = f" No mask applies to: {format_truncated_list(unmasked_names, 10)}." if unmasked_names else ""
        log.warning('camera "%s" has privacy masks but no footage; check that its name is right.%s', name, advice)


def _strip_digits(name: str) -> str:
    return re.sub(r"\d", "", name.casefold())
