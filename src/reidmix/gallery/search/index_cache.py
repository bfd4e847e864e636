"""Keeping one vector index current, for any number of concurrent searches."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from reidmix.gallery.search.vector_index import EmptyGallery, VectorIndex
from reidmix.storage.database import Database
from reidmix.storage.records import ConcurrentDeletion

_MAX_ATTEMPTS = 5


class IndexCache:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._index: VectorIndex | None = None
        self._lock = threading.Lock()  # transactions begin in the order in which they advance the index

    @contextmanager
    def open_index(self) -> Iterator[VectorIndex]:
        """Begin a read transaction, and yield the index as it sees it."""
        with ExitStack() as stack:
            with self._lock:
                transaction = stack.enter_context(self.database.read())
                # The attribute is cleared first, so that the old index is freed before a new one is loaded.
                index, self._index = self._index, None
                index = index and index.advance(transaction)
                self._index = index = index or VectorIndex(transaction)
            yield index

    def run_with_index[Result](self, operation: Callable[[VectorIndex], Result]) -> Result:
        """Call `operation` again if a sighting that it reads is deleted meanwhile."""
        for _ in range(_MAX_ATTEMPTS - 1):
            with suppress(ConcurrentDeletion), self.open_index() as index:
                return operation(index)
        with self.open_index() as index:
            return operation(index)

    def prepare(self) -> None:
        """Load the index before a search needs it, and replace it once many of its rows have changed."""
        with suppress(EmptyGallery, ConcurrentDeletion):
            with self.open_index() as index:
                index.warm_up()
            if index.needs_compaction:  # searches go on with the old one meanwhile
                with self.database.read() as transaction:
                    (index := VectorIndex(transaction)).warm_up()
                with self._lock:
                    self._index = index

    def clear(self) -> None:
        with self._lock:
            self._index = None
