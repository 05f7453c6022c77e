"""A namespace's raw contents as plain Python values, read and written with no help from tarry."""

import contextlib
import sqlite3

from redis.crc import key_slot

from tests.support.redis_servers import SLOTS

NAMESPACE = "kept"
TABLES = [f"tarry_{NAMESPACE}_{table}" for table in ("jobs", "records", "tallies")]
MADE_BY_SERVER = {"seq", "rest", "place", "rest_due", "gate_due"}
REDIS_KINDS = ("redis", "partitions")
REDIS_TYPES = {
    b"string": (["GET"], "SET"),
    b"hash": (["HGETALL"], "HSET"),
    b"set": (["SMEMBERS"], "SADD"),
    b"zset": (["ZRANGE", 0, -1, "WITHSCORES"], "ZADD"),
}


@contextlib.contextmanager
def _cursor(kind, backend):
    if kind == "sqlite":
        connection = sqlite3.connect(backend.url.removeprefix("sqlite:///"))
    elif kind == "postgres":
        import psycopg

        connection = psycopg.connect(backend.url)
    else:
        import pymysql

        connection = pymysql.connect(
            host="127.0.0.1", port=backend.port, user="root", database="tarry"
        )
    with contextlib.closing(connection):
        yield connection.cursor()
        connection.commit()


def dump(kind, backend, schema):
    if kind in REDIS_KINDS:
        return {"commands": [it for node in _nodes(backend) for it in _redis_commands(node)]}
    tables = {}
    with _cursor(kind, backend) as cursor:
        for table in TABLES:
            cursor.execute(f"SELECT * FROM {table}" + " ORDER BY seq" * table.endswith("jobs"))
            names = [column[0] for column in cursor.description]
            tables[table] = [
                {k: v for k, v in zip(names, row, strict=True) if k not in MADE_BY_SERVER}
                for row in cursor.fetchall()
            ]
    return {"schema": [part for part in schema.split(";\n") if part.strip()], "tables": tables}


def _nodes(backend):
    return getattr(backend, "nodes", [backend])


def _redis_commands(backend):
    for key in sorted(backend.ask("KEYS", f"tarry:{{{NAMESPACE}*")):
        (read, *options), write = REDIS_TYPES[backend.ask("TYPE", key)]
        values = backend.ask(read, key, *options)
        values = values if isinstance(values, list) else [values]
        yield [write, key, *(reversed(values) if write == "ZADD" else values)]
        if (expires := backend.ask("PEXPIRETIME", key)) > 0:
            yield ["PEXPIREAT", key, expires]


def restore(kind, backend, data):
    if kind in REDIS_KINDS:
        nodes = _nodes(backend)
        for command in data["commands"]:
            nodes[key_slot(command[1]) * len(nodes) // SLOTS].ask(*command)
        return
    mark = "?" if kind == "sqlite" else "%s"
    with _cursor(kind, backend) as cursor:
        for statement in data["schema"]:
            cursor.execute(statement)
        for table, rows in data["tables"].items():
            for row in rows:
                columns, marks = ", ".join(row), ", ".join([mark] * len(row))
                cursor.execute(f"INSERT INTO {table} ({columns}) VALUES ({marks})", [*row.values()])
