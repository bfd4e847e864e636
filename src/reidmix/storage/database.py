"""Connections and transactions. Readers never wait, because SQLite is in WAL mode. Writers take turns."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from sqlalchemy import Connection, CursorResult, Engine, Executable, QueuePool, Row, create_engine
from sqlalchemy.exc import DBAPIError

from reidmix.errors import InputError
from reidmix.files import LOCK_NAME, lock_directory, make_absolute
from reidmix.locks import is_aborted
from reidmix.progress import log
from reidmix.storage.busy import POLL_SECONDS, retry_while_busy
from reidmix.storage.file_journal import reconcile_files
from reidmix.storage.layout import APPLICATION_ID, DATABASE_NAME, FORMAT, is_gallery
from reidmix.storage.private_files import Permissions
from reidmix.storage.reserve import is_disk_full, is_reserve_depleted, release_reserve, restore_reserve

MAX_BOUND_IDS = 10_000  # in one IN clause
_LOCK_HANDOFF_SECONDS = 0.02  # twice the interval at which a waiting writer polls
_TRUNCATE_TIMEOUT_SECONDS = 30
_SHARED_MEMORY_BYTES = 2**17  # more than the index of the write-ahead log, which opening the database creates
_PRAGMAS = """
    PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA synchronous = FULL; PRAGMA cache_size = -16384;
    PRAGMA journal_size_limit = 8388608; PRAGMA temp_store = MEMORY
"""


class Transaction:
    """All reads see one state of the database. It belongs to one thread."""

    def __init__(self, database: Database, connection: Connection) -> None:
        self.database, self.directory, self._connection = database, database.directory, connection

    @cached_property
    def permissions(self) -> Permissions:
        return Permissions.from_file(self.database.file)

    def execute(self, statement: Executable, parameters: Any = None) -> CursorResult[*tuple[Any, ...]]:
        return self._connection.execute(statement, parameters)

    def execute_many(self, statement: Executable, rows: list[dict[str, Any]]) -> None:
        if rows:
            self.execute(statement, rows)

    def fetch_scalar(self, statement: Executable) -> Any:
        """Return the first value of the first row, or None."""
        return self.execute(statement).scalar()

    def fetch_column(self, statement: Executable) -> list[Any]:
        return list(self.execute(statement).scalars())

    def fetch_rows(self, statement: Executable) -> list[Row[*tuple[Any, ...]]]:
        return list(self.execute(statement).all())

    def fetch_array(self, statement: Executable, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return numeric rows as a structured array. It reads the driver's cursor, which is twice as fast."""
        with self.execute(statement) as result:
            return np.fromiter(cast(Iterable[Any], result.cursor), dtype)


class WriteLock(threading.local):
    def __init__(self, directory: Path) -> None:
        self._directory, self._is_held = directory, False

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Hold the gallery's write lock, which excludes other threads and processes. It is reentrant."""
        if self._is_held:
            yield
            return
        log_wait = partial(log.info, "Waiting for another process that is writing to %s", self._directory)
        with lock_directory(self._directory, log_wait, timeout_seconds=2):
            self._is_held = True
            try:
                yield
            finally:
                self._is_held = False


class Database:
    """A gallery's storage. Threads may share it."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.file = directory, directory / DATABASE_NAME
        self.lock = WriteLock(directory).hold
        self._engine = create_sqlite_engine(partial(_open_current_format, directory, self.lock))
        weakref.finalize(self, self._engine.dispose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def exists(self) -> bool:
        return is_gallery(self.directory)

    def is_writable(self) -> bool:
        return os.access(self.directory, os.W_OK)

    def close(self) -> None:
        """Close the idle connections. A later transaction opens a new one."""
        self._engine.dispose()
        if is_reserve_depleted(self.directory):  # closing has freed the space of the write-ahead log
            with suppress(OSError), FileLock(self.directory / LOCK_NAME, timeout=0):  # a timeout is an OSError
                self._reclaim_reserve()

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        with self._open_connection() as connection:
            self._run_statement(connection, "BEGIN")
            self._run_statement(
                connection, "PRAGMA schema_version"
            )  # the first read fixes the state that all others see
            yield Transaction(self, connection)

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Commit all changes to rows, blobs and embeddings, or none of them."""
        with self._open_connection() as connection, self.lock():
            reconcile_files(self.directory, connection)
            try:
                self._run_statement(connection, "BEGIN IMMEDIATE")
                yield Transaction(self, connection)
                connection.commit()
            finally:
                connection.rollback()
                reconcile_files(self.directory, connection)

    def yield_lock(self) -> None:
        """Call this between the transactions of a long job, so that a waiting writer acquires the lock."""
        time.sleep(_LOCK_HANDOFF_SECONDS)

    def run_with_reserve[Result](self, operation: Callable[[], Result]) -> Result:
        """Call `operation`, a step of a deletion. If the disk is full, release the reserve and call it again."""
        try:
            return operation()
        except (InputError, OSError) as error:
            if not is_disk_full(error):
                raise
        with self.lock():
            release_reserve(self.directory)
            try:
                self._run_checkpoint("PASSIVE")  # the next transaction then reuses the log's space
                return operation()
            finally:
                self._reclaim_reserve()

    def _reclaim_reserve(self) -> None:
        """Take back as much of the reserve as the disk has, before another program uses that space."""
        with suppress(OSError):
            restore_reserve(self.directory, Permissions.from_file(self.file))

    def truncate_log(self) -> None:
        """Empty the write-ahead log, which holds earlier versions of rows. It waits for readers that still use it."""
        deadline = time.monotonic() + _TRUNCATE_TIMEOUT_SECONDS
        while not self._run_checkpoint("TRUNCATE"):
            if time.monotonic() > deadline or is_aborted(self.directory):
                log.warning("%s-wal: is being read; deleted names stay in it until its last reader closes", self.file)
                return
            time.sleep(POLL_SECONDS)  # an attempt blocks writers for as long

    def _run_checkpoint(self, mode: str) -> bool:
        with self._open_connection() as connection:
            return not connection.exec_driver_sql(f"PRAGMA wal_checkpoint({mode})").scalar()

    def _run_statement(self, connection: Connection, statement: str) -> None:
        if not connection.in_transaction():
            connection.begin()
        driver_connection = cast(sqlite3.Connection, connection.connection.driver_connection)
        retry_while_busy(self.directory, lambda: driver_connection.execute(statement).fetchall())

    @contextmanager
    def _open_connection(self) -> Iterator[Connection]:
        with translate_errors(self.file), self._engine.connect() as connection:
            yield connection


def create_sqlite_engine(connect: Callable[[], sqlite3.Connection]) -> Engine:
    """`connect` must disable the driver's implicit transactions, with `isolation_level=None`."""
    return create_engine("sqlite://", creator=connect, poolclass=QueuePool, max_overflow=-1, hide_parameters=True)


def split_ids(ids: Iterable[int]) -> Iterator[tuple[int, ...]]:
    """Split `ids` into batches that fit an IN clause."""
    return batched(ids, MAX_BOUND_IDS, strict=False)


@contextmanager
def translate_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (DBAPIError, sqlite3.DatabaseError) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        raise InputError(f"{file}: {cause}; what was committed before is kept") from error


def _open_current_format(directory: Path, lock: Callable[[], AbstractContextManager[None]]) -> sqlite3.Connection:
    """Open the database, and migrate it first if it has an earlier format."""
    if not is_gallery(directory):
        raise InputError(f"{directory}: is not a gallery; `reidmix index` makes one")
    open_connection = partial(retry_while_busy, directory, partial(_open_database, directory / DATABASE_NAME))
    try:
        connection, version = open_connection()
    except sqlite3.OperationalError as error:
        if not is_disk_full(error):
            raise
        release_reserve(directory, _SHARED_MEMORY_BYTES)
        connection, version = open_connection()
    if version == FORMAT:
        return connection
    connection.close()
    if version > FORMAT:
        raise InputError(f"{directory / DATABASE_NAME}: has format {version}, newer than {FORMAT}; upgrade reidmix")
    from reidmix.storage.migrations import migrate_gallery  # Alembic takes 0.3 s to import

    if not os.access(directory, os.W_OK):
        raise InputError(f"{directory}: has format {version} and is read-only; open a writable copy, which is migrated")
    with lock():
        migrate_gallery(directory)
    return _open_current_format(directory, lock)


def _open_database(file: Path) -> tuple[sqlite3.Connection, int]:
    """Return a connection and the gallery's format."""
    options = "mode=rw"
    if not os.access(file.parent, os.W_OK):  # SQLite cannot create the index of the write-ahead log there
        options = "mode=ro" if file.with_name(f"{file.name}-wal").exists() else "immutable=1"
    with ExitStack() as on_error:
        connection = sqlite3.connect(
            f"{make_absolute(file).as_uri()}?{options}",
            timeout=POLL_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        on_error.callback(connection.close)
        if connection.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
            raise InputError(f"{file}: empty, damaged or not a gallery's database")
        connection.executescript(_PRAGMAS)
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        on_error.pop_all()
    return connection, version
