"""Migrations run inside the transaction that gateway.store.migrations hands over."""

from alembic import context

from gateway.store.schema import metadata

context.configure(context.config.attributes["connection"], target_metadata=metadata, transactional_ddl=True)
with context.begin_transaction():
    context.run_migrations()
