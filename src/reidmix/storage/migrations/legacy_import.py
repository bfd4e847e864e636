"""Copying a gallery of format 1 or 2 into the tables and files of format 3. All ids are kept.

Format 2 only added tables to format 1, so a table that is absent counts as empty.
"""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import Connection

from reidmix.matching import lsh
from reidmix.media.box_table import BOX_ROW_DTYPE, UNTRACKED
from reidmix.progress import Progress
from reidmix.storage import blobs
from reidmix.storage.embedding_files import EmbeddingFiles
from reidmix.storage.layout import DATABASE_NAME, UPLOADS_NAME
from reidmix.storage.migrations.legacy_models import BUNDLED_NAMES, add_missing_probes
from reidmix.storage.private_files import Permissions, sync_paths
from reidmix.storage.reserve import restore_reserve

_BATCH_SIZE = 1024
_MODEL_ID = 1
_PADDING_BYTES = 4096
type Fields = dict[str, Any]


class LegacyImporter:
    def __init__(self, old_connection: sqlite3.Connection, connection: Connection, directory: Path) -> None:
        self._old, self._new, self._directory = old_connection, connection, directory
        self._old.row_factory = sqlite3.Row
        self._old_tables = {row["name"] for row in self._old.execute("SELECT name FROM sqlite_master")}
        self._permissions, self._now = Permissions.from_file(directory / DATABASE_NAME), time.time()

    def import_gallery(self) -> None:
        embedding_files = self._import_model()
        self._import_sources(self._import_cameras())
        self._import_erased_sources()
        self._import_people()
        self._import_sightings(embedding_files)
        self._import_state()
        self._import_uploads()
        self._import_erasure_requests()
        restore_reserve(self._directory, self._permissions)

    def _read_old_rows(self, table: str, clause: str = "", *values: object) -> Iterator[sqlite3.Row]:
        return self._old.execute(f"SELECT * FROM {table} {clause}", values) if table in self._old_tables else iter(())

    def _find_old_row(self, table: str, column: str, value: object) -> sqlite3.Row | None:
        return next(self._read_old_rows(table, f"WHERE {column} = ?", value), None)

    def _execute_statement(self, statement: str, *values: object) -> Any:
        return self._new.exec_driver_sql(statement, values)

    def _insert_rows(self, table: str, rows: Iterable[Fields]) -> None:
        """All of `rows` must have the same keys."""
        for batch in batched(rows, _BATCH_SIZE, strict=False):
            statement = f"INSERT INTO {table} ({', '.join(batch[0])}) VALUES (:{', :'.join(batch[0])})"
            self._new.exec_driver_sql(statement, list(batch))

    def _import_model(self) -> EmbeddingFiles:
        (model,) = self._read_old_rows("model")
        old_file = self._directory / Path(model["file"]).name
        file, dimension = add_missing_probes(old_file), len(model["planes"]) // (2 * lsh.HASH_BITS)
        aliases = [BUNDLED_NAMES[old_file.name], old_file.name] if old_file.name in BUNDLED_NAMES else []
        fields = {"id": _MODEL_ID, "state": "active", "file_name": file.name, "aliases": json.dumps(aliases)}
        self._insert_rows("models", [fields | {"dimension": dimension, "hyperplanes": model["planes"]}])
        names = (
            {row["name"] for row in self._read_old_rows("files")} if "files" in self._old_tables else {old_file.name}
        )
        paths = {name: self._directory / name for name in names | ({file.name} - {old_file.name})}
        self._insert_rows("owned_files", ({"name": name, "size_bytes": _measure_bytes(paths[name])} for name in paths))
        return EmbeddingFiles.locate(self._directory, _MODEL_ID, dimension)

    def _import_cameras(self) -> dict[int, int | None]:
        """Return the new id of each old one. The unnamed camera becomes None."""
        rows, row_by_key = list(self._read_old_rows("cameras")), dict[str, Fields]()
        for row in filter(lambda row: row["name"], rows):
            row_by_key.setdefault(row["name"].casefold(), {**row, "name_key": row["name"].casefold()})
        self._insert_rows("cameras", row_by_key.values())
        return {row["id"]: row_by_key[row["name"].casefold()]["id"] if row["name"] else None for row in rows}

    def _import_sources(self, camera_ids: dict[int, int | None]) -> None:
        def convert_source(row: sqlite3.Row) -> Fields:
            path, start, utc_offset = Path(os.fsdecode(row["path"])), row["start"], None
            if zone := self._find_old_row("zones", "source", row["id"]):
                utc_offset = int(zone["seconds_east"])
            elif start is not None:  # it was shown in this computer's zone
                utc_offset = (datetime.fromtimestamp(start).astimezone().utcoffset() or timedelta()) // timedelta(0, 1)
            return {
                "id": row["id"],
                "kind": ("video" if path.is_absolute() else "live") if row["is_video"] else "image",
                "state": "active",
                "content_hash": row["content"],
                "path": row["path"],
                "file_stem": os.fsencode(path.stem),
                "camera_id": camera_ids[row["camera"]],
                "start_time": start,
                "utc_offset": utc_offset,
                "indexed_time": self._now,
                "retention_time": self._now if start is None else start,
            }

        self._insert_rows("sources", map(convert_source, self._read_old_rows("sources")))
        self._insert_rows(
            "source_copies",
            ({"source_id": row["source"], "path": row["path"]} for row in self._read_old_rows("copies")),
        )

    def _get_or_create_source(self, content_hash: bytes, kind: str) -> int:
        source_id = self._execute_statement("SELECT id FROM sources WHERE content_hash = ?", content_hash).scalar()
        statement = "INSERT INTO sources (kind, state, content_hash) VALUES (?, 'pending', ?)"
        return source_id or self._execute_statement(statement, kind, content_hash).lastrowid

    def _import_erased_sources(self) -> None:
        """`recordings` and `forgotten` become columns of `sources`, and `forgotten_boxes` becomes `tombstones`."""
        mark_erased = "UPDATE sources SET state = 'erased' WHERE id = ? AND state = 'pending'"
        for row in self._read_old_rows("recordings"):
            source_id = self._get_or_create_source(row["content"], "video")
            self._execute_statement(
                "UPDATE sources SET path_hash = ?, first_packet_hash = ?, frame_fingerprints = ?, frame_count = ?, "
                "fps = ?, resume_frame = ?, erased_frame_count = ? WHERE id = ?",
                *(
                    row[name]
                    for name in ("place", "opening", "landmarks", "frames", "fps", "resume_at", "forgotten_frames")
                ),
                source_id,
            )
            if row["forgotten_frames"]:
                self._execute_statement(mark_erased, source_id)
            for tombstone in self._read_old_rows("forgotten_boxes", "WHERE recording = ?", row["id"]):
                first_frame, last_frame = np.frombuffer(tombstone["rows"], BOX_ROW_DTYPE)["frame"][[0, -1]].tolist()
                fields = {"first_frame": first_frame, "last_frame": last_frame, "boxes": tombstone["rows"]}
                self._insert_rows("tombstones", [fields | {"source_id": source_id}])
        for row in self._read_old_rows("forgotten"):
            source_id = self._get_or_create_source(row["content"], "video")
            # Format 1 kept only the id of an erased track. Under other ids, any new track could be that person.
            self._execute_statement(
                mark_erased if row["track"] is None else "UPDATE sources SET is_sealed = 1 WHERE id = ?", source_id
            )

    def _import_people(self) -> None:
        self._insert_rows(
            "people", ({"id": row["id"], "merged_into": row["merged_into"]} for row in self._read_old_rows("people"))
        )
        self._insert_rows(
            "person_notes",
            (
                {"person_id": row["id"], "padding": bytes(_PADDING_BYTES), "name": row["name"], "note": row["note"]}
                for row in self._read_old_rows("people", "WHERE name != '' OR note != ''")
            ),
        )
        self._insert_rows(
            "rejections",
            ({"sighting_id": row["item"], "person_id": row["person"]} for row in self._read_old_rows("rejections")),
        )
        if last_id := self._find_old_row("sqlite_sequence", "name", "people"):
            self._execute_statement("DELETE FROM sqlite_sequence WHERE name = 'people'")
            self._insert_rows("sqlite_sequence", [dict(last_id)])

    def _import_sightings(self, embedding_files: EmbeddingFiles) -> None:
        statement = "SELECT items.*, vector FROM items JOIN vectors ON item = id ORDER BY id"
        with Progress("Migrating", self._old.execute("SELECT count(*) FROM items").fetchone()[0]) as progress:
            for items in batched(self._old.execute(statement), _BATCH_SIZE, strict=False):
                ids, paths = np.array([item["id"] for item in items]), []
                for files, column in ((embedding_files.vectors, "vector"), (embedding_files.sketches, "sketch")):
                    records = np.frombuffer(b"".join(item[column] for item in items), files.dtype)
                    paths += files.write(ids, records.reshape(len(ids), -1), self._permissions)
                converted = [self._import_item(item, embedding_files.record_bytes) for item in items]
                self._insert_rows("sightings", (sighting for sighting, _, _ in converted))
                self._insert_rows("segments", (segment for _, segment, _ in converted))
                sync_paths([*paths, *(path for _, _, blob_path in converted for path in (blob_path, blob_path.parent))])
                progress.advance(len(items))

    def _import_item(self, item: sqlite3.Row, embedding_bytes: int) -> tuple[Fields, Fields, Path]:
        """Write the item's blob. Return its rows of `sightings` and `segments`, and the blob's path."""
        statement = "SELECT kind, camera_id, start_time FROM sources WHERE id = ?"
        source_kind, camera_id, start = self._execute_statement(statement, item["source"]).one()
        boxes, scene, member = (
            self._find_old_row(table, "item", item["id"]) for table in ("boxes", "scenes", "members")
        )
        crops = [
            blobs.Crop(crop["picture"], crop["frame"], crop["second"], crop["box"] and json.loads(crop["box"]))
            for crop in self._read_old_rows("crops", "WHERE item = ? ORDER BY frame", item["id"])
        ]
        segment_boxes = [np.frombuffer(boxes["rows"], BOX_ROW_DTYPE)] if boxes else []
        content = blobs.encode_blob(blobs.Blob(crops, segment_boxes, scene["picture"] if scene else None))
        start_time, end_time = (
            None if start is None else start + item[name] for name in ("first_second", "last_second")
        )
        blob_directory = blobs.format_blob_directory(camera_id, start_time or self._now)
        blobs.write_blob(
            path := blobs.get_blob_path(self._directory, blob_directory, item["id"]), content, self._permissions
        )
        sighting = {
            "id": item["id"],
            "sort_key": item["key"],
            "kind": 0 if source_kind == "image" else 1 if item["track"] == UNTRACKED else 2,
            "camera_id": camera_id,
            "start_time": start_time,
            "end_time": end_time,
            "retention_time": self._now if end_time is None else end_time,
            "crop_count": len(crops),
            "blob_directory": blob_directory,
            "size_bytes": blobs.round_to_blocks(len(content)) + embedding_bytes,
            "person_id": member["person"] if member else None,
            "confidence": member["confidence"] if member else None,
            "correction": member["is_corrected"] if member else 0,
        }
        first_frame, last_frame = segment_boxes[0]["frame"][[0, -1]].tolist() if boxes else (0, 0)
        segment = {
            "sighting_id": item["id"],
            "position": 0,
            "source_id": item["source"],
            "track_id": None if item["track"] == UNTRACKED else item["track"],
            "first_frame": first_frame,
            "last_frame": last_frame,
            "first_second": item["first_second"],
            "last_second": item["last_second"],
        }
        return sighting, segment, path

    def _import_state(self) -> None:
        state = next(self._read_old_rows("state"), None)
        self._execute_statement(
            "INSERT INTO state (last_sighting_id, sighting_count, sighting_bytes, max_duration, link_options) "
            "SELECT max(?, coalesce(max(id), 0)), count(*), coalesce(sum(size_bytes), 0), "
            "coalesce(max(end_time - start_time), 0), ? FROM sightings",
            state["last_item"] if state else 0,
            (state and state["linked_with"]) or None,
        )
        self._execute_statement(
            "UPDATE sources SET retention_time = coalesce((SELECT max(sightings.retention_time) FROM segments "
            "JOIN sightings ON sightings.id = sighting_id WHERE source_id = sources.id), retention_time)"
        )

    def _import_uploads(self) -> None:
        """An upload that is not the file of a completely indexed source becomes a job."""
        rows = self._execute_statement(
            "SELECT id, path, resume_frame FROM sources WHERE kind = 'video' AND state = 'active' "
            "UNION ALL SELECT source_id, path, NULL FROM source_copies"
        )
        source_by_name = {Path(os.fsdecode(path)).parent.name: (key, frame) for key, path, frame in rows.all()}
        for row in self._read_old_rows("files", "WHERE name LIKE ? ORDER BY rowid", f"{UPLOADS_NAME}/%"):
            directory = self._directory / row["name"]
            source_id, resume_frame = source_by_name.get(directory.name, (None, 1))
            self._execute_statement("UPDATE owned_files SET source_id = ? WHERE name = ?", source_id, row["name"])
            options_file = directory / ".options.json"
            for video in directory.glob("[!.]*") if resume_frame else ():
                options = json.loads(options_file.read_bytes()) if options_file.exists() else {}
                self._insert_job(
                    "upload", "waiting", {"directory": directory.name, "name": video.name, "options": options}
                )

    def _import_erasure_requests(self) -> None:
        """The matches that an erasure reported were kept in the audit log, or in `chores` while it was unfinished."""
        no_targets: Fields = {"source_ids": [], "sighting_ids": []}
        with suppress(FileNotFoundError), (self._directory / "audit.log").open("rb") as file:
            for line in filter(lambda line: b'"probabilities"' in line, file):
                with suppress(ValueError, KeyError):  # a full disk may have truncated the line
                    entry = json.loads(line)
                    self._insert_job(
                        "erasure", "done", no_targets | {"remaining": entry["probabilities"]}, entry["request"]
                    )
        for row in self._read_old_rows("chores", "WHERE name LIKE 'erasure %'"):
            _, request_key, remaining = row["name"].split(" ", 2)
            self._insert_job("erasure", "running", no_targets | {"remaining": json.loads(remaining)}, request_key)

    def _insert_job(self, kind: str, state: str, parameters: Fields, request_key: str | None = None) -> None:
        fields = {"kind": kind, "state": state, "parameters": json.dumps(parameters), "request_key": request_key}
        self._insert_rows("jobs", [fields | {"created_time": self._now}])


def _measure_bytes(path: Path) -> int:
    """Return the size of a file, or of the files in a directory."""
    return sum(file.stat().st_size for file in (path, *path.glob("*")) if file.is_file())
