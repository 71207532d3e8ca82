"""Writes the files in this folder, with the code and the test support of 0.1.0.

    git worktree add ../v0.1.0 3ebef7d
    PYTHONPATH=../v0.1.0 python tests/schema/v0_1_0/make.py

primary.sql.xz and standby.sql.xz are dumps of a pair that has failed over once. upgraded.sql.xz is
an old bus that 0.1.0 upgraded. Each .backup is 0.1.0's backup of the database of that name.
The tokens were thrown away, and the key that signs logins is replaced.
"""

# ruff: noqa: E402

import lzma
import os
from datetime import timedelta
from pathlib import Path

import django

os.environ |= {
    "DJANGO_SETTINGS_MODULE": "cortexweb.settings",
    "CORTEX_BUS_IGNORE_CONFIG_FILES": "1",
}
django.setup()

from django.test.utils import setup_test_environment

from busadmin import __version__
from busadmin.bus import options, retention
from busadmin.bus.access import agents, tokens
from busadmin.bus.bulk import bulk_actions
from busadmin.doctor import diagnosis, snoozes
from busadmin.doctor.alerts import announcements, webhook
from busadmin.models import User
from busadmin.schema import catalog, install
from tests.schema.old_bus import dump, old_bus
from tests.standby.sites import Sites, consume, send
from tests.support import triage
from tests.support.fixtures import sign_in
from tests.support.postgres import running_postgres
from tests.support.server import Server, cortexbus, eventually

HERE = Path(__file__).resolve().parent
ACTOR = "user:admin"
AWKWARD = '{"n": 123456789012345678901234567890.10, "text": "tab\\t line\\n \\\\. é 🚌"}'


def fill_messages(database):
    database.execute("SELECT bus.send('jobs', %s::jsonb, 5, E'a\\r\\n\\\\.\\n')", AWKWARD)
    database.read_many("jobs", 1, vt=3600, reader="coder")
    for body in ['{"from": "coder", "correlation_id": "job-1"}', {"raw": "{}"}, "text", [1]]:
        database.send("jobs", body)
    database.send("jobs", correlation_id="".join(str(n * n) for n in range(500)))
    database.send("jobs", delay=3600, idempotency_key="once")
    database.send("jobs", correlation_id="open", confirm_within=60)
    database.send("jobs", correlation_id="answered", confirm_within=60)
    database.send("replies", correlation_id="answered", sent_by="coder")
    database.execute("SELECT bus.requeue('jobs', %s, 'once')", database.send("jobs"))
    database.execute("SELECT bus.archive('jobs', %s)", database.send("jobs"))
    database.execute("SELECT bus.delete('jobs', %s)", database.send("jobs"))
    database.send("inbox_health_check", {"from": "coder"}, sent_by="coder")
    dead = [database.dead_letter("failing", {"n": n}, f"error {n}") for n in range(5)]
    database.execute("SELECT bus.edit_message(%s, 0, '\"edited\"', NULL, %s)", dead[0], ACTOR)
    operator = sign_in("operator")
    for action, msg_id in [("requeue", dead[1]), ("archive", dead[2])]:
        bulk_actions.start(triage.preview(operator, action, [(msg_id, 0)]), ACTOR)
    triage.preview(operator, "archive")
    database.read_many("failing_dlq", 1, vt=3600)
    database.execute("""
        UPDATE bus.queues SET paused_at = now(), retry_backoff = 5, dlq_archive_after = NULL,
            archive_duplicates = true WHERE name = 'replies'
    """)


def fill_access(database):
    for name in ("coder", "disabled", "revoked", "removed"):
        agents.add(name, ACTOR, read=["job*"])
    tokens.rotate("coder", ACTOR, grace=3600)
    tokens.rotate("revoked", ACTOR, grace=0)
    tokens.revoke("revoked", ACTOR)
    agents.set_disabled("disabled", ACTOR, True)
    agents.remove("removed", ACTOR)
    admin = User(username="admin", role="admin")
    admin.set_password("only for tests")
    admin.save()
    sign_in("viewer").post("/login/", {"username": "admin", "password": "wrong"})
    options.change("retention", retention.Retention(36500, 36500), ACTOR)
    database.execute("""UPDATE bus.permissions SET labels = '{"team": "a"}'""")


def fill_pair(sites):
    for body in ("left behind", "also left behind"):
        sites.s.send("inbox_orchestrator", body)
    sites.standby.start()
    queue, on_primary, on_standby = sites.worker()
    send(on_primary, queue, "finished on the standby")
    sites.sync(2)
    sites.fail_over()
    consume(on_standby, queue)
    send(on_standby, queue, "sent to the standby", idempotency_key="twice")
    sites.come_back()
    send(on_primary, queue, "mirrored")
    sites.sync(2)
    on_primary.call("read", queue=queue, vt=3600)
    sites.primary.client("hbus_" + "0" * 64).attempt("read", queue=queue)
    sites.sync(2)
    for table in ("readers", "queue_history", "findings"):
        eventually(lambda table=table: sites.p.value(f"SELECT 1 FROM bus.{table}"))


def fill_findings(database):
    webhook.change("https://hooks.example.com/bus", ACTOR)
    database.execute("UPDATE bus.findings SET opened_at = opened_at - interval '1 hour'")
    announcements.announce()
    first, second, *_ = diagnosis.current().open
    snoozes.snooze(first, None, ACTOR)
    snoozes.snooze(second, timedelta(hours=8), ACTOR)


def write(postgres, name, database, backup):
    """Returns the tables that have rows."""
    database.execute("UPDATE bus.identity SET secret_key = 'only for tests'")
    text = "\n".join(dump(postgres, database, "--no-privileges")) + "\n"
    (HERE / f"{name}.sql.xz").write_bytes(lzma.compress(text.encode()))
    if backup:
        cortexbus("backup", HERE / f"{name}.backup", database=database)
    return {t for t in catalog.own_tables() if database.value(f"SELECT 1 FROM {t} LIMIT 1")}


def main(postgres):
    primary = Server(postgres.database()).start()
    sites = Sites(primary, postgres.database())
    try:
        primary.database.use_in_django()
        fill_access(sites.p)
        fill_messages(sites.p)
        fill_pair(sites)
    finally:
        sites.close()
        primary.stop()
    fill_findings(sites.p)
    sites.p.execute(
        "UPDATE bus.messages SET state = 'archived', archived_at = now() WHERE msg_id = %s",
        sites.p.send("jobs"),
    )
    filled = write(postgres, "primary", sites.p, True) | write(postgres, "standby", sites.s, False)

    old = old_bus(postgres)
    old.execute("""
        ALTER TABLE bus.messages ADD tenant text DEFAULT 'blue', ADD sent_by int;
        INSERT INTO bus.archives (queue_name, body) VALUES ('nulls', '{"correlation_id": "old"}')
    """)
    old.use_in_django()
    install.migrate(take_over=True)
    old.send("inbox_coder", "since the upgrade")
    filled |= write(postgres, "upgraded", old, True)
    print("Empty everywhere:", *sorted(set(catalog.own_tables()) - filled))


if __name__ == "__main__":
    assert (__version__, install.release()) == ("0.1.0", "0001_schema")
    setup_test_environment()
    with running_postgres() as running:
        main(running)
