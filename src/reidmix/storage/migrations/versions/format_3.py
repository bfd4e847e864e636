"""Create the tables of format 3, and copy a gallery of format 1 or 2 into them."""

from pathlib import Path

from alembic import context, op

from reidmix.storage.migrations.legacy_import import LegacyImporter

revision, down_revision = "3", None


def upgrade() -> None:
    connection, attributes = op.get_bind(), context.config.attributes
    for statement in Path(__file__).with_suffix(".sql").read_text("utf-8").split(";")[:-1]:
        connection.exec_driver_sql(statement)
    LegacyImporter(attributes["old_connection"], connection, attributes["directory"]).import_gallery()
