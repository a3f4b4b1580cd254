"""The workload's learned mix."""

from alembic import op
from sqlalchemy import Column, Integer, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "mixes", Column("id", Integer, primary_key=True, autoincrement=False), Column("record", Text, nullable=False)
    )
