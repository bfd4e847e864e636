"""Expiring the oldest footage, by age or to meet a size limit. The work is proportional to what expires.

Unlike an erasure, it keeps no tombstones, and blurs nobody. An undated source's age counts from its indexing.
"""

import math
import os
import re
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import NamedTuple, Self

from reidmix.errors import InputError
from reidmix.gallery import uploads
from reidmix.gallery.audit import append_audit_entry
from reidmix.media.times import parse_age
from reidmix.progress import Progress
from reidmix.storage.database import Database, Transaction
from reidmix.storage.repositories import owned_files, sighting_writes, sightings, sources, state
from reidmix.storage.repositories.sighting_writes import DELETION_BATCH_SIZE

_SOURCE_ROW_BYTES = 4096  # about the most that the rows of one source occupy
_UNIT_BYTES = {"m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class Expired(NamedTuple):
    """How many sightings and sources were deleted."""

    sightings: int = 0
    sources: int = 0


@dataclass(frozen=True)
class RetentionPolicy:
    max_age_seconds: float | None = None
    max_bytes: int | None = None

    @classmethod
    def parse(cls, keep: str | timedelta | None, max_size: str | int | None) -> Self:
        """`keep` is an age such as "30d". `max_size` is a size such as "500GB", or a number of bytes."""
        age = parse_age(keep) if isinstance(keep, str) else keep
        if keep is not None and not (isinstance(age, timedelta) and age > timedelta(0)):
            raise InputError(f"--keep takes a time such as 30d or 12h, not {keep!r}")
        return cls(
            None if age is None else age.total_seconds(),
            _parse_size(max_size) if isinstance(max_size, str) else max_size,
        )

    @property
    def is_enabled(self) -> bool:
        return self.max_age_seconds is not None or self.max_bytes is not None

    def validate(self, transaction: Transaction) -> None:
        """Raise `InputError` if `max_bytes` leaves no room for footage, since everything would then expire."""
        if self.max_bytes is not None and self.max_bytes <= (fixed_bytes := state.compute_fixed_bytes(transaction)):
            raise InputError(
                f"--max-size is {self.max_bytes / 1e6:,.0f} MB, but {transaction.directory} needs "
                f"{fixed_bytes / 1e6:,.0f} MB without any footage; nothing was deleted"
            )


def _parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,2})?)\s*([mgt]i?)b?", text.strip().lower())):
        raise InputError(f"--max-size takes a size such as 500GB or 1.5TB, not {text!r}")
    return int(float(match[1]) * _UNIT_BYTES[match[2]])


def is_expiry_due(transaction: Transaction, policy: RetentionPolicy) -> bool:
    """Return True if the gallery is over its size limit. The age limit is enforced on a schedule."""
    return _compute_excess_bytes(transaction, policy) > 0


def expire_footage(database: Database, policy: RetentionPolicy, client: str) -> Expired:
    """Delete in batches, between which other writers proceed. An interrupted call loses nothing else."""
    if not policy.is_enabled:
        raise InputError("give --keep, --max-size or both")
    cutoff = -math.inf if policy.max_age_seconds is None else time.time() - policy.max_age_seconds
    with database.read() as transaction:
        policy.validate(transaction)
        expected_count = sightings.count_expired(transaction, cutoff)
    total = Expired()
    try:
        with Progress("Expiring", max(1, expected_count)) as progress:
            while any(batch := database.run_with_reserve(partial(_expire_batch, database, policy, cutoff))):
                total = Expired(total.sightings + batch.sightings, total.sources + batch.sources)
                if batch.sightings and progress.completed < progress.total:
                    progress.advance(min(batch.sightings, progress.total - progress.completed))
                database.yield_lock()
    finally:
        if any(total):
            database.run_with_reserve(
                partial(append_audit_entry, database.directory, "expire", client, **total._asdict())
            )
    return total


def _compute_excess_bytes(transaction: Transaction, policy: RetentionPolicy) -> int:
    return 0 if policy.max_bytes is None else state.compute_size_bytes(transaction) - policy.max_bytes


def _expire_batch(database: Database, policy: RetentionPolicy, cutoff: float) -> Expired:
    with database.write() as transaction:
        oldest = sightings.list_oldest(transaction, DELETION_BATCH_SIZE)
        is_selected = oldest["retention_time"] < cutoff
        # A source goes once no older sighting is left.
        oldest_time = float(oldest["retention_time"][0]) if len(oldest) else math.inf
        if source_count := _expire_sources(transaction, min(cutoff, oldest_time), DELETION_BATCH_SIZE):
            return Expired(0, source_count)
        if not is_selected.any() and (excess_bytes := _compute_excess_bytes(transaction, policy)) > 0:
            # An upload frees more than many sightings do, so the size is measured again after each one.
            upload_time = owned_files.find_earliest_retention_time(transaction)
            last_time = math.inf if upload_time is None else upload_time
            source_cutoff = math.nextafter(min(oldest_time, last_time), math.inf)
            limit = min(DELETION_BATCH_SIZE, 1 + excess_bytes // _SOURCE_ROW_BYTES) if upload_time is None else 1
            if source_count := _expire_sources(transaction, source_cutoff, limit):
                return Expired(0, source_count)
            is_selected = (oldest["size_bytes"].cumsum() - oldest["size_bytes"] < excess_bytes) & (
                oldest["retention_time"] <= last_time
            )
        return Expired(sighting_writes.delete_sightings(transaction, oldest["id"][is_selected].tolist()))


def _expire_sources(transaction: Transaction, cutoff: float, limit: int) -> int:
    if expired_sources := sources.list_expired(transaction, cutoff, limit):
        uploads.delete_uploads(transaction, uploads.list_attached_ids(transaction, expired_sources))
        missing_ids = [source.id for source in expired_sources if source.is_live or not os.path.lexists(source.path)]
        sources.mark_expired(transaction, expired_sources, missing_ids)
    return len(expired_sources)
