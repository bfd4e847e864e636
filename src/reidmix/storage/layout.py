"""The names in a gallery's directory. Importing this module does not import SQLAlchemy."""

from pathlib import Path

FORMAT = 4  # in `PRAGMA user_version`; it is also the id of the latest Alembic revision
APPLICATION_ID = int.from_bytes(b"RIDM")
DATABASE_NAME = "gallery.sqlite"
BLOBS_NAME = "blobs"
EMBEDDINGS_NAME = "embeddings"
UPLOADS_NAME = "uploads"


def is_gallery(path: Path) -> bool:
    return (path / DATABASE_NAME).is_file()
