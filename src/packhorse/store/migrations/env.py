"""Runs the migrations for Alembic, inside the transaction that `packhorse.store.upgrades` provides."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
