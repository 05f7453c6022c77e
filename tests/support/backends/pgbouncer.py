"""PgBouncer in transaction mode, before a PostgreSQL of its own. `kill()` kills PgBouncer."""

from tests.support.backends import postgres
from tests.support.server import HOST, Server, binary

# Round robin gives each transaction another session, which exposes any reliance on one.
CONFIG = """
[databases]
postgres = host={host} port={server} user=postgres
[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 100
max_client_conn = 500
server_round_robin = 1
log_connections = 0
log_disconnections = 0
"""


class Backend(Server):
    account = "postgres"

    def __init__(self, *settings):
        """`settings` are for the PostgreSQL server."""
        super().__init__()
        self.server = postgres.Backend(*settings)
        self.sql = self.server.sql

    @property
    def url(self):
        return f"postgresql://postgres@{HOST}:{self.port}/postgres"

    def prepare(self):
        self.server.__enter__()
        config = CONFIG.format(host=HOST, port=self.port, server=self.server.port)
        (self.path / "pgbouncer.ini").write_text(config)

    def command(self):
        return [binary("pgbouncer", "pgbouncer"), "pgbouncer.ini"]

    def answers(self):
        return postgres.answers(self.url)

    def __exit__(self, *_):
        super().__exit__()
        if self.server.path:
            self.server.__exit__()
