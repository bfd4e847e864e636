"""The tables of gallery format 4. `docs/schema.md` gives the design.

Times are seconds since 1970, and a column that ends in `_second` counts from its source's start. Crops, frames and
embeddings are never stored here: SQLite leaves copies of a row in other pages when it rebalances a B-tree.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

PAGE_BYTES = 4096
metadata = MetaData()
_Id = BigInteger().with_variant(Integer, "sqlite")  # only INTEGER is an alias of SQLite's rowid


def _define_entity(name: str, *items: Any) -> Table:
    """Define a table whose `id` is never reused."""
    return Table(name, metadata, Column("id", _Id, primary_key=True), *items, sqlite_autoincrement=True)


def _define_required(name: str, column_type: Any, default: object = None, **options: Any) -> Column[Any]:
    return Column(
        name, column_type, nullable=False, server_default=None if default is None else str(default), **options
    )


def _define_reference(
    name: str, table: str, on_delete: str | None = "CASCADE", nullable: bool = False, **options: Any
) -> Column[int]:
    return Column(name, _Id, ForeignKey(f"{table}.id", ondelete=on_delete), nullable=nullable, **options)


alembic_version = Table("alembic_version", metadata, Column("version_num", Text, primary_key=True))

state = Table(  # one row
    "state",
    metadata,
    _define_required("last_sighting_id", BigInteger, 0),
    _define_required("sighting_count", BigInteger, 0),
    _define_required("sighting_bytes", BigInteger, 0),  # the sum of sightings.size_bytes
    _define_required("max_duration", Double, 0),  # of any sighting; it bounds the index scan of a time filter
    _define_required("epoch", BigInteger, 0),  # incremented by a change after which readers must reload
    Column("link_options", JSON(none_as_null=True)),  # [threshold, calibrate] of the last link
    _define_required("is_model_provisional", Boolean, 0),  # created for camera settings; indexing chooses the model
)

models = _define_entity(  # the id names the model's directory of embedding files
    "models",
    _define_required("state", Text),  # active, staged or obsolete
    _define_required("file_name", Text),
    _define_required("aliases", JSON),  # other names by which `index --model` may refer to it
    _define_required("dimension", Integer),
    _define_required("hyperplanes", LargeBinary),  # float16 (bits, dimension), for SimHash
)

owned_files = Table(  # files that the gallery created, and so may delete
    "owned_files",
    metadata,
    Column("name", Text, primary_key=True),  # a model file, or an upload's directory
    _define_required("size_bytes", BigInteger, 0),
    _define_reference("source_id", "sources", "SET NULL", nullable=True, index=True),  # of an indexed upload
    _define_required("masked_region_id", BigInteger, 0),  # its camera's privacy masks up to this id are black in it
)

cameras = _define_entity(
    "cameras",
    _define_required("name", Text),
    _define_required("name_key", Text, unique=True),  # the case-folded name
    Column("timezone", Text),  # an IANA name; NULL means the offset of each source's start
    _define_required("clock_offset_seconds", Double, 0),
)

sources = _define_entity(  # the row outlives an erasure, without path, camera and time
    "sources",
    _define_required("kind", Text),  # video, image or live
    _define_required("state", Text),  # pending, active, empty, erased or expired
    _define_required("content_hash", LargeBinary, unique=True),  # SHA-256 of its longest version
    Column("path", LargeBinary, index=True),  # where it was last indexed; a label if it is live
    Column("file_stem", LargeBinary, index=True),
    _define_reference("camera_id", "cameras", None, nullable=True),  # NULL if unknown
    Column("start_time", Double),  # NULL if undated
    Column("utc_offset", Integer),  # in seconds, of the zone in which the start was given
    Column("indexed_time", Double),
    Column("retention_time", Double, index=True),  # its age is counted from this time; NULL unless it is active
    Column("detector", Text),  # that found its people; NULL for boxes from elsewhere
    Column("fps", Double),  # if it was given in place of the video's timestamps
    _define_required("frame_count", BigInteger, 0),  # 0 if unknown
    Column("resume_frame", BigInteger),  # from which tracking continues; NULL once it is complete
    Column("path_hash", LargeBinary, index=True),  # these three identify another version of a video
    Column("first_packet_hash", LargeBinary, index=True),
    Column("frame_fingerprints", LargeBinary),
    _define_required("erased_frame_count", BigInteger, 0),  # its length when it was erased as a whole
    _define_required("is_sealed", Boolean, 0),  # accepts no new tracks, because erased ones have no tombstones
    Column("frame_width", Integer),  # in the pixels of its boxes; NULL if it was indexed before format 4
    Column("frame_height", Integer),
    Column("detector_choice", Text),  # `DetectorChoice`; NULL if `detector` is
    _define_required("has_imported_boxes", Boolean, 0),  # a box file was indexed with it
    _define_required("needs_detection", Boolean, 0),  # a region or fixed object that it was indexed with is gone
    Index("ix_sources_camera_start", "camera_id", "start_time"),
    Index("ix_sources_state_kind", "state", "kind"),
)

source_copies = Table(  # other paths at which a source was indexed
    "source_copies",
    metadata,
    _define_reference("source_id", "sources", primary_key=True),
    Column("path", LargeBinary, primary_key=True, index=True),
    sqlite_with_rowid=False,
)

file_signatures = Table(  # so that an unchanged file is not read again
    "file_signatures",
    metadata,
    Column("path_hash", LargeBinary, primary_key=True),
    _define_required("signature", LargeBinary),  # a hash of its size and timestamps
    _define_required("content_hash", LargeBinary),
    _define_reference("source_id", "sources", index=True),
    sqlite_with_rowid=False,
)

sightings = Table(
    "sightings",
    metadata,
    Column("id", _Id, primary_key=True, autoincrement=False),  # from state.last_sighting_id
    _define_required("sort_key", BigInteger),  # a hash: an order that the order of indexing does not change
    _define_required("kind", Integer),  # `SightingKind`
    _define_reference("camera_id", "cameras", None, nullable=True),
    Column("start_time", Double, index=True),  # NULL if undated
    Column("end_time", Double),
    _define_required("retention_time", Double, index=True),  # its end, or else the time of indexing
    _define_required("crop_count", Integer),
    _define_required("blob_directory", Text),  # CAMERA_ID/DAY when it was first stored
    _define_required("size_bytes", BigInteger),  # of its blob and its embedding
    _define_required("revision", Integer, 0),  # incremented when it is extended
    _define_reference("person_id", "people", None, nullable=True),  # NULL until it is linked
    Column("confidence", Double),
    _define_required("correction", Integer, 0),  # `Correction`
    Column("motionless_cell", Integer),  # the grid cell of its box's centre; NULL unless it is motionless
    Index(
        "ix_sightings_motionless",
        "camera_id",
        "motionless_cell",
        "start_time",
        sqlite_where=text("motionless_cell IS NOT NULL"),
    ),
    Index("ix_sightings_camera_time", "camera_id", "start_time", "end_time"),
    Index("ix_sightings_person", "person_id", "kind"),
)

segments = Table(  # the part of a sighting that lies in one source
    "segments",
    metadata,
    _define_reference("sighting_id", "sightings", primary_key=True),
    Column("position", Integer, primary_key=True),  # from 0, in order of time
    _define_reference("source_id", "sources", None),
    Column("track_id", BigInteger),  # NULL for an image or an untracked box
    _define_required("first_frame", BigInteger),  # 0 for an image
    _define_required("last_frame", BigInteger),
    _define_required("first_second", Double),
    _define_required("last_second", Double),
    Index("ix_segments_source_frame", "source_id", "last_frame"),
    Index("ix_segments_source_track", "source_id", "track_id"),
    sqlite_with_rowid=False,
)

changes = _define_entity(  # the latest insertions, extensions and deletions, from which readers catch up
    "changes", _define_required("sighting_id", BigInteger)
)

staged_embeddings = Table(  # the sightings that a rebuild has embedded with the staged model
    "staged_embeddings", metadata, _define_reference("sighting_id", "sightings", primary_key=True)
)

tombstones = _define_entity(  # the boxes of an erased sighting, by which it is kept out and blurred
    "tombstones",
    _define_reference("source_id", "sources"),
    _define_required("first_frame", BigInteger),
    _define_required("last_frame", BigInteger),
    _define_reference("camera_id", "cameras", "SET NULL", nullable=True),
    Column("start_time", Double),
    Column("end_time", Double),
    _define_required("boxes", LargeBinary),
    Index("ix_tombstones_source_frame", "source_id", "last_frame"),
    Index("ix_tombstones_camera_time", "camera_id", "start_time"),
)

people = _define_entity(
    "people",
    _define_reference("merged_into", "people", nullable=True, index=True),  # the old id still resolves
    _define_required("version", Integer, 0),  # incremented when its sightings or its notes change
    _define_required("sighting_count", BigInteger, 0),  # these two are derived from its sightings
    _define_required("dwell_seconds", Double, 0),
)

person_notes = Table(
    "person_notes",
    metadata,
    _define_reference("person_id", "people", primary_key=True),
    # A page of zeros pushes the text into overflow pages. SQLite never copies those, and zeroes them on deletion.
    _define_required("padding", LargeBinary),
    _define_required("name", Text),
    _define_required("note", Text),
)

rejections = Table(  # a user said that this sighting is not this person
    "rejections",
    metadata,
    _define_reference("sighting_id", "sightings", primary_key=True),
    _define_reference("person_id", "people", primary_key=True, index=True),
    sqlite_with_rowid=False,
)

hourly_counts = Table(  # derived from the dated, linked sightings
    "hourly_counts",
    metadata,
    Column("camera_id", BigInteger, primary_key=True),  # 0 if unknown
    Column("hour_start", BigInteger, primary_key=True),
    Column("utc_offset", Integer, primary_key=True),
    _define_required("person_count", Integer),
    sqlite_with_rowid=False,
)

jobs = _define_entity(
    "jobs",
    _define_required("kind", Text),  # upload, adapt, link, retention or erasure
    _define_required("state", Text),  # waiting, running, done, failed or cancelled
    _define_required("parameters", JSON),
    _define_required("message", Text, ""),
    Column("request_key", Text, index=True),  # equal for a repeated request
    _define_required("created_time", Double),
    Index("ix_jobs_kind_state", "kind", "state"),
)

camera_regions = _define_entity(
    "camera_regions",
    _define_reference("camera_id", "cameras", index=True),
    _define_required("kind", Text),  # line, zone, ignore or privacy_mask
    _define_required("name", Text),
    _define_required("points", JSON),  # fractions of the frame's width and height
)

pending_redactions = Table(  # a region that has not been applied to a stored sighting yet
    "pending_redactions",
    metadata,
    _define_reference("sighting_id", "sightings", primary_key=True),
    _define_reference("region_id", "camera_regions", primary_key=True, index=True),
    sqlite_with_rowid=False,
)

fixed_objects = _define_entity(  # a poster or a mannequin, whose motionless sightings are not stored
    "fixed_objects",
    _define_reference("camera_id", "cameras", index=True),
    _define_required("box", JSON),  # left, top, right, bottom, as fractions of the frame
    _define_required("padding", LargeBinary),  # as in person_notes
    Column("thumbnail", LargeBinary),  # 24×48 RGB; NULL once a user has removed the object
)

# The remaining tables are reserved. This version writes no rows to them.

region_events = Table(  # derived from boxes: a crossing of a line, or a stay in a zone
    "region_events",
    metadata,
    _define_reference("region_id", "camera_regions", primary_key=True),
    Column("start_time", Double, primary_key=True),
    _define_reference("sighting_id", "sightings", primary_key=True, index=True),
    _define_required("end_time", Double),
    Column("is_forward", Boolean),  # NULL for a zone
    sqlite_with_rowid=False,
)

person_tags = Table(
    "person_tags",
    metadata,
    _define_reference("person_id", "people", primary_key=True),
    Column("tag", Text, primary_key=True, index=True),
    sqlite_with_rowid=False,
)

corrections = _define_entity(  # the history from which a correction is undone
    "corrections",
    _define_reference("person_id", "people", index=True),
    _define_reference("user_id", "users", "SET NULL", nullable=True),
    _define_required("action", Text),
    _define_required("created_time", Double),
    _define_required("padding", LargeBinary),  # as in person_notes
    _define_required("previous_state", JSON),
)

users = _define_entity(
    "users",
    _define_required("name", Text, unique=True),
    _define_required("role", Text),  # viewer, reviewer or administrator
    _define_required("password_hash", Text),
)

credentials = _define_entity(
    "credentials",
    _define_reference("user_id", "users", index=True),
    _define_required("kind", Text),  # session or api_token
    _define_required("secret_hash", LargeBinary, unique=True),
    Column("expiry_time", Double),
)

backups = _define_entity("backups", _define_required("path", LargeBinary), _define_required("created_time", Double))
