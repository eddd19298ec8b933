"""The record and the queues."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "audit",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("patients", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_audit_at"), "audit", ["at"])
    op.create_table(
        "bundles",
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("file", sa.Text(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("version", "file"),
    )
    op.create_table(
        "eyes",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("patient_id", sa.Text(), nullable=False),
        sa.Column("eye", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("updated", sa.DateTime(timezone=True), nullable=False),
        sa.Column("withdrawn", sa.Boolean(), nullable=False),
        sa.Column("deceased", sa.Boolean(), nullable=False),
        sa.Column("last_test", sa.Date(), nullable=False),
        sa.Column("next_test", sa.Date(), nullable=True),
        sa.Column("md", sa.Double(), nullable=True),
        sa.Column("md_rate", sa.Double(), nullable=True),
        sa.Column("progression", sa.Double(), nullable=True),
        sa.Column("progression_level", sa.Text(), nullable=True),
        sa.Column("rapid_worsening", sa.Double(), nullable=True),
        sa.Column("rapid_worsening_level", sa.Text(), nullable=True),
        sa.Column("central_field", sa.Double(), nullable=True),
        sa.Column("central_field_level", sa.Text(), nullable=True),
        sa.Column("preliminary", sa.Boolean(), nullable=False),
        sa.Column("needs_10_2", sa.Boolean(), nullable=False),
        sa.Column("flags", sa.Text(), nullable=False),
        sa.Column("task", sa.Text(), nullable=True),
        sa.Column("urgency", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("eyes_by_central_field", "eyes", ["central_field", "id"])
    op.create_index("eyes_by_progression", "eyes", ["progression", "id"])
    op.create_index("eyes_by_rapid_worsening", "eyes", ["rapid_worsening", "id"])
    op.create_index(op.f("ix_eyes_last_test"), "eyes", ["last_test"])
    op.create_index(op.f("ix_eyes_patient_id"), "eyes", ["patient_id"])
    op.create_index(op.f("ix_eyes_updated"), "eyes", ["updated"])
    op.create_index(op.f("ix_eyes_urgency"), "eyes", ["urgency"])
    op.create_table(
        "facts",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("patient_id", sa.Text(), nullable=False),
        sa.Column("message_id", sa.BigInteger(), nullable=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=True),
        sa.Column("day", sa.Date(), nullable=True),
        sa.Column("fact", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("facts_by_day", "facts", ["day", "patient_id"])
    op.create_index(
        "facts_corrections",
        "facts",
        ["key"],
        sqlite_where=sa.text("kind = 'correction'"),
        postgresql_where=sa.text("kind = 'correction'"),
    )
    op.create_index(op.f("ix_facts_key"), "facts", ["key"])
    op.create_index(op.f("ix_facts_message_id"), "facts", ["message_id"])
    op.create_index(op.f("ix_facts_patient_id"), "facts", ["patient_id"])
    op.create_table(
        "fhir_awaited",
        sa.Column("message_id", sa.BigInteger(), nullable=False),
        sa.Column("reference", sa.Text(), nullable=False),
        sa.Column("not_before", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("message_id", "reference"),
    )
    op.create_index(op.f("ix_fhir_awaited_not_before"), "fhir_awaited", ["not_before"])
    op.create_index(op.f("ix_fhir_awaited_reference"), "fhir_awaited", ["reference"])
    op.create_table(
        "fhir_resources",
        sa.Column("reference", sa.Text(), nullable=False),
        sa.Column("patient_id", sa.Text(), nullable=True),
        sa.Column("written", sa.DateTime(timezone=True), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("filed", sa.LargeBinary(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("reference"),
    )
    op.create_index(op.f("ix_fhir_resources_patient_id"), "fhir_resources", ["patient_id"])
    op.create_table(
        "messages",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("received", sa.DateTime(timezone=True), nullable=False),
        sa.Column("format", sa.Text(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("sender", sa.Text(), nullable=False),
        sa.Column("control_id", sa.Text(), nullable=False),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("reply", sa.LargeBinary(), nullable=True),
        sa.Column("body", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("digest"),
    )
    op.create_index(op.f("ix_messages_control_id"), "messages", ["control_id"])
    op.create_index(op.f("ix_messages_received"), "messages", ["received"])
    op.create_index("messages_by_sender", "messages", ["sender", "received"])
    op.create_index(
        "messages_held",
        "messages",
        ["id"],
        sqlite_where=sa.text("state = 'held'"),
        postgresql_where=sa.text("state = 'held'"),
    )
    op.create_index(
        "messages_unusual",
        "messages",
        ["state", "id"],
        sqlite_where=sa.text("state != 'read'"),
        postgresql_where=sa.text("state != 'read'"),
    )
    op.create_table(
        "notes",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "outbox",
        sa.Column("eye_id", sa.Text(), nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("revision", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("delivered", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("backlog", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("changed", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("not_before", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("attempts", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("cause", sa.Text(), nullable=True),
        sa.Column("message_id", sa.BigInteger(), nullable=True),
        sa.Column("remote", sa.JSON(), nullable=True),
        sa.PrimaryKeyConstraint("eye_id", "destination"),
    )
    op.create_index(
        "outbox_waiting",
        "outbox",
        ["destination", "backlog", "changed"],
        sqlite_where=sa.text("revision > delivered"),
        postgresql_where=sa.text("revision > delivered"),
    )
    op.create_table(
        "patients",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("authority", sa.Text(), nullable=False),
        sa.Column("number", sa.Text(), nullable=False),
        sa.Column("family", sa.Text(), nullable=True),
        sa.Column("given", sa.Text(), nullable=True),
        sa.Column("search", sa.Text(), nullable=True),
        sa.Column("birth_date", sa.Date(), nullable=True),
        sa.Column("sex", sa.Text(), nullable=True),
        sa.Column("deceased", sa.Boolean(), nullable=True),
        sa.Column("merged_into", sa.Text(), nullable=True),
        sa.Column("eyes", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("revision", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("assessed", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("backlog", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("changed", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("not_before", sa.Double(), server_default=sa.text("0"), nullable=False),
        sa.Column("attempts", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("cause", sa.Text(), nullable=True),
        sa.Column("message_id", sa.BigInteger(), nullable=True),
        sa.Column("backfilled", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(op.f("ix_patients_number"), "patients", ["number"])
    op.create_index(
        "patients_merged",
        "patients",
        ["merged_into"],
        sqlite_where=sa.text("merged_into IS NOT NULL"),
        postgresql_where=sa.text("merged_into IS NOT NULL"),
    )
    op.create_index(
        "patients_to_backfill",
        "patients",
        ["id"],
        sqlite_where=sa.text("backfilled = 0 AND eyes > 0"),
        postgresql_where=sa.text("backfilled = 0 AND eyes > 0"),
    )
    op.create_index(
        "patients_waiting",
        "patients",
        ["backlog", "changed"],
        sqlite_where=sa.text("revision > assessed"),
        postgresql_where=sa.text("revision > assessed"),
    )
    op.create_table(
        "results",
        sa.Column("eye_id", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
        sa.Column("bundle", sa.Text(), nullable=False),
        sa.Column("result", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("eye_id", "version"),
    )
    op.create_index(op.f("ix_results_bundle"), "results", ["bundle"])
    op.create_index(op.f("ix_results_created"), "results", ["created"])
    op.create_table(
        "tokens",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("scopes", sa.Text(), nullable=False),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
        sa.Column("revoked", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("digest"),
        sa.UniqueConstraint("name"),
    )
