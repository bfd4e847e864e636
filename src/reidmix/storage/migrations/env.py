"""Alembic's entry point. `migrate_gallery` supplies the connection."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
with context.begin_transaction():
    context.run_migrations()
