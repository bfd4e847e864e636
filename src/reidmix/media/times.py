"""Parses and formats dates and times in user input and in camera file names."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from reidmix.errors import InputError

TimeLike = datetime | date | str
_DATETIME_PATTERN = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T _]+(\d\d?)([:.-])(\d\d)(?:\5(\d\d))?(.*))?", re.I)
_FILENAME_DATETIME_PATTERN = re.compile(
    r"(?<!\d)(20\d\d)[-_.]?(\d\d)[-_.]?(\d\d)(?:\D|\Wat\W)?(\d\d)[-_.:h]?(\d\d)(?:[-_.:m]?(\d\d))?(Z?)"
)


def parse_time(value: TimeLike, end_of_day: bool = False) -> datetime:
    """Parse `value` into an aware datetime, by default in the local time zone.

    A date without a time resolves to the start of the day, or to its end if `end_of_day` is True.
    """
    try:
        timestamp = _parse_datetime_text(value.strip()) if isinstance(value, str) else value
        if not isinstance(timestamp, datetime):
            timestamp = datetime.combine(timestamp, time.max if end_of_day else time.min)
            return timestamp.astimezone()
        return timestamp if timestamp.utcoffset() is not None else _attach_local_timezone(timestamp)
    except InputError:
        raise
    except (ValueError, OverflowError, TypeError) as error:
        examples = "2026-03-01, 2026-03-01T08:30 or 2026-03-01T08:30+01:00"
        raise InputError(f"{value!r} is not a date and time such as {examples}") from error


def _parse_datetime_text(text: str) -> datetime | date:
    if match := _DATETIME_PATTERN.fullmatch(text):
        year, month, day, hour, _, minute, second, suffix = match.groups()
        text = f"{year}-{month:0>2}-{day:0>2}"
        if hour:  # Python would read 08.30 as a fraction of a second
            text += f"T{hour:0>2}:{minute}:{second or '00'}{suffix.upper().replace('UTC', 'Z').replace(' ', '')}"
    with suppress(ValueError):
        return date.fromisoformat(text)
    return datetime.fromisoformat(text)


def _attach_local_timezone(timestamp: datetime) -> datetime:
    fold_0, fold_1 = (timestamp.replace(fold=fold).astimezone() for fold in (0, 1))
    if fold_0 != fold_1:
        choices = " or ".join(timestamp.replace(tzinfo=candidate.tzinfo).isoformat() for candidate in (fold_0, fold_1))
        raise InputError(f"{timestamp} is ambiguous or skipped at a daylight saving transition. Specify {choices}")
    return fold_0


def parse_filename_time(name: str) -> datetime | None:
    """Return the datetime in a file name such as door_20260301_083000.mp4, or None."""
    if match := _FILENAME_DATETIME_PATTERN.search(name):
        with suppress(ValueError):  # the digits are not a valid date
            year, month, day, hour, minute, second = (int(part or 0) for part in match.groups()[:6])
            return datetime(year, month, day, hour, minute, second, tzinfo=UTC if match[7] else None)
    return None


def format_time(start: datetime, end: datetime | None = None) -> str:
    """Format `start`, or the range to `end`, with its UTC offset: 2026-03-01 08:30:00 to 08:30:09 +01:00."""
    text = f"{start:%Y-%m-%d %H:%M:%S}"
    if end and (end_text := f"{end.astimezone(start.tzinfo):%Y-%m-%d %H:%M:%S}") != text:
        text += f" to {end_text.removeprefix(text[:11])}"
    offset = f"{start:%z}"
    return f"{text} {offset[:3]}:{offset[3:5]}" if start.utcoffset() != timedelta(0) else f"{text} UTC"


def parse_age(text: str) -> timedelta | None:
    """Parse a duration such as 30d, 12h or 2w. Return None if `text` has another format."""
    if not (match := re.fullmatch(r"(\d{1,5})\s*(h(ours?)?|d(ays?)?|w(eeks?)?)", text.strip(), re.I)):
        return None
    return timedelta(hours=int(match[1]) * {"h": 1, "d": 24, "w": 168}[match[2][0].lower()])
