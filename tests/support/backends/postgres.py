"""PostgreSQL. Only the superuser `postgres` needs no password."""

import psycopg

from tests.support.server import HOST, Server, binary

_FAST = ("fsync=off", "full_page_writes=off", "shared_buffers=32MB", "min_wal_size=2MB")


class Backend(Server):
    account = "postgres"
    small_wal_segments = False  # True makes them 1 MB, as they always are without `durable`

    @property
    def url(self):
        return f"postgresql://postgres@{HOST}:{self.port}/postgres"

    def prepare(self):
        options = ["-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync", "-A", "trust"]
        options += ["--wal-segsize=1"] if self.small_wal_segments or not self.durable else []
        self.create_data([binary("initdb", "postgresql"), "-D", "data", *options], options)
        rules = f"host all postgres {HOST}/32 trust\nhost all all {HOST}/32 scram-sha-256\n"
        (self.path / "data" / "pg_hba.conf").write_text(rules)

    def command(self):
        # A killed server cannot remove shared memory segments, but files go with its folder.
        settings = ["dynamic_shared_memory_type=mmap", "max_connections=400"]
        settings += [*(() if self.durable else _FAST), *self.settings]
        place = ["-D", "data", "-h", HOST, "-p", str(self.port), "-k", ""]
        return [binary("postgres", "postgresql"), *place, *(f"--{s}" for s in settings)]

    def answers(self):
        return answers(self.url)

    def sql(self, text, params=None):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(text, params)
            return cursor.fetchall() if cursor.description else None


def answers(url):
    try:
        with psycopg.connect(url, connect_timeout=5) as connection:
            return connection.execute("SELECT 1").fetchone()
    except psycopg.OperationalError:
        return False
