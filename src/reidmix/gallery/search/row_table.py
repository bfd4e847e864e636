"""The small columns of every sighting, in memory, one array for each column."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from reidmix.matching.similarity import IndexArray
from reidmix.storage.records import SightingFilter
from reidmix.storage.repositories.sightings import INDEX_ROW

Mask = NDArray[np.bool_]
MAX_APPENDED_ROWS = 20_000


class RowTable:
    """The loaded rows are in the order of their sort keys, and appended ones follow in the order of their ids.

    `apply_changes` returns a new version that shares the arrays. It writes only beyond the end of earlier versions,
    apart from the end time and crop count of an extended sighting. So threads may go on reading earlier versions.
    """

    def __init__(self, records: NDArray[Any]) -> None:
        """`records` are of `INDEX_ROW`, in ascending order of id."""
        self.row_count = self.loaded_count = len(records)
        order = np.argsort(records["sort_key"], kind="stable")
        row_by_rank = np.empty_like(order)
        row_by_rank[order] = np.arange(len(order))
        self._columns = {name: _add_capacity(records[name][order]) for name in INDEX_ROW.names or ()}
        self._sorted_ids, self._row_by_rank = _add_capacity(records["id"]), _add_capacity(row_by_rank)
        self.deleted_rows = np.empty(0, np.intp)

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self._columns[column][: self.row_count]

    def get_records(self, rows: IndexArray) -> NDArray[Any]:
        """Return `rows` as an array of `INDEX_ROW`."""
        records = np.empty(len(rows), INDEX_ROW)
        for name, column in self._columns.items():
            records[name] = column[rows]
        return records

    def list_rows_by_id(self) -> IndexArray:
        """Return the rows that are not deleted, in the order in which their embeddings are stored."""
        rows = self._row_by_rank[: self.row_count]
        return rows[~np.isin(rows, self.deleted_rows)]

    def find_rows(self, sighting_ids: Sequence[int] | NDArray[np.int64]) -> IndexArray:
        """Return the rows of those of `sighting_ids` that exist, in ascending order."""
        rows = self._look_up_rows(np.asarray(sighting_ids, np.int64))
        return np.setdiff1d(rows[rows >= 0], self.deleted_rows)

    def _look_up_rows(self, ids: NDArray[np.int64]) -> IndexArray:
        """Return each id's row, or -1."""
        ranks = self._sorted_ids[: self.row_count].searchsorted(ids).clip(max=self.row_count - 1)
        return np.where(self._sorted_ids[ranks] == ids, self._row_by_rank[ranks], -1)

    def apply_changes(self, changed_ids: Sequence[int], records: NDArray[Any]) -> tuple[Self, IndexArray]:
        """`records` are those of `changed_ids` that still exist. Return the new version, and their rows.

        Call it on the latest version only. At most `MAX_APPENDED_ROWS` may be appended in all.
        """
        table, rows = copy.copy(self), self._look_up_rows(records["id"])
        table.row_count += int((is_new := rows < 0).sum())
        rows[is_new] = appended_rows = np.arange(self.row_count, table.row_count)
        for name, column in self._columns.items():
            column[rows] = records[name]
        self._sorted_ids[appended_rows], self._row_by_rank[appended_rows] = records["id"][is_new], appended_rows
        table.deleted_rows = np.union1d(self.deleted_rows, self.find_rows(np.setdiff1d(changed_ids, records["id"])))
        return table, rows

    def compute_mask(self, sighting_filter: SightingFilter) -> Mask:
        """Return whether each row exists and passes `sighting_filter`."""
        camera_ids, since, until = sighting_filter
        mask = self["is_dated"].copy() if sighting_filter.has_time else np.ones(self.row_count, bool)
        if camera_ids is not None:
            mask &= np.logical_or.reduce([self["camera_id"] == camera_id for camera_id in camera_ids])
        if since is not None:
            mask &= self["last"] >= since
        if until is not None:
            mask &= self["first"] <= until
        mask[self.deleted_rows] = False
        return mask


def _add_capacity(values: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([values, np.zeros(MAX_APPENDED_ROWS, values.dtype)])
