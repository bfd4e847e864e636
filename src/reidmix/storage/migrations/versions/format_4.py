"""Add what camera regions, fixed objects and repeated detection need."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, ForeignKey, Integer, LargeBinary, Text, text

revision, down_revision = "4", "3"


def upgrade() -> None:
    new_columns: dict[str, list[Column[Any]]] = {
        "state": [Column("is_model_provisional", Boolean, nullable=False, server_default="0")],
        "owned_files": [Column("masked_region_id", BigInteger, nullable=False, server_default="0")],
        "sources": [
            Column("frame_width", Integer),
            Column("frame_height", Integer),
            Column("detector_choice", Text),
            Column("has_imported_boxes", Boolean, nullable=False, server_default="0"),
            Column("needs_detection", Boolean, nullable=False, server_default="0"),
        ],
        "sightings": [Column("motionless_cell", Integer)],
    }
    for table, columns in new_columns.items():
        for column in columns:
            op.add_column(table, column)
    # Format 3 stored "default" for both Intel's detector and the fallback.
    op.execute(
        "UPDATE sources SET detector_choice = CASE detector WHEN 'default' THEN 'default' ELSE 'named' END "
        "WHERE detector IS NOT NULL"
    )
    op.create_index(
        "ix_sightings_motionless",
        "sightings",
        ["camera_id", "motionless_cell", "start_time"],
        sqlite_where=text("motionless_cell IS NOT NULL"),
    )
    op.create_table(
        "pending_redactions",
        Column("sighting_id", Integer, ForeignKey("sightings.id", ondelete="CASCADE"), primary_key=True),
        Column("region_id", Integer, ForeignKey("camera_regions.id", ondelete="CASCADE"), primary_key=True, index=True),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "fixed_objects",
        Column("id", Integer, primary_key=True),
        Column("camera_id", Integer, ForeignKey("cameras.id", ondelete="CASCADE"), nullable=False, index=True),
        Column("box", JSON, nullable=False),
        Column("padding", LargeBinary, nullable=False),
        Column("thumbnail", LargeBinary),
        sqlite_autoincrement=True,
    )
