"""Each eye's priority and measured figures. Every stored patient is queued to be assessed again."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_PARKED = 1e18


def upgrade() -> None:
    op.add_column("eyes", sa.Column("priority", sa.Text()))
    op.add_column("eyes", sa.Column("headline", sa.Text()))
    op.add_column("eyes", sa.Column("focus", sa.Text()))
    op.add_column("eyes", sa.Column("modelled_md", sa.Double()))
    op.add_column("eyes", sa.Column("md_slope", sa.Double()))
    op.add_column("eyes", sa.Column("last_seen", sa.Date()))
    # `md` was the modelled one. Until it is assessed again, an eye keeps its Task and its place in the order.
    op.execute(
        """
        UPDATE eyes SET
            modelled_md = md,
            md = NULL,
            last_seen = last_test,
            urgency = urgency / 100 + CASE
                WHEN flags LIKE '% possibly-neurological %' THEN 4 WHEN urgency >= 1 THEN 3 ELSE 1 END,
            focus = CASE
                WHEN flags LIKE '% possibly-neurological %' THEN 'progression'
                WHEN flags LIKE '% rapid-worsening %' THEN 'rapid-worsening'
                WHEN flags LIKE '% acceleration %' OR flags LIKE '% progression %'
                    OR flags LIKE '% sudden-change %' THEN 'progression'
                WHEN flags LIKE '% central-loss %' THEN 'central-field'
                ELSE 'progression' END
        """
    )
    op.create_index(op.f("ix_eyes_priority"), "eyes", ["priority"])
    # Live work keeps its place, and parked work gets another chance. A lease is left to run out.
    queued = """
        UPDATE patients SET
            revision = revision + 1,
            changed = CASE WHEN revision > assessed THEN changed ELSE :now END,
            backlog = CASE WHEN revision > assessed AND not_before != :parked THEN backlog ELSE 1 END,
            attempts = CASE WHEN not_before = :parked THEN 0 ELSE attempts END,
            not_before = CASE WHEN not_before = :parked THEN 0 ELSE not_before END
        """
    op.execute(sa.text(queued).bindparams(now=time.time(), parked=_PARKED))
