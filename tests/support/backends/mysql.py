"""MariaDB, or MySQL if $TARRY_TEST_BIN holds that instead."""

import os
from pathlib import Path

import pymysql

from tests.support.server import HOST, Server, binary

# A server ignores a "loose" option that it doesn't have.
_FAST = (
    "innodb-flush-log-at-trx-commit=2",
    "innodb-doublewrite=0",
    "innodb-buffer-pool-size=64M",
    "loose-innodb-log-file-size=16M",
    "loose-innodb-flush-method=nosync",
    "loose-debug-no-sync",
    "performance-schema=OFF",
    "sync-binlog=0",
)
# The settings that change the files of a new data folder.
_LAYOUT = ("innodb-data-file-path", "innodb-page-size", "innodb-file-per-table", "lower-case")


def is_oracle():
    folder = os.environ.get("TARRY_TEST_BIN")
    return bool(folder) and Path(folder, "mysqld").exists() and not any(Path(folder).glob("maria*"))


class Backend(Server):
    account = "mysql"

    @property
    def url(self):
        return f"mysql://root@{HOST}:{self.port}/tarry"

    def _options(self):
        place = [f"--datadir={self.path}/data", f"--tmpdir={self.path}"]
        settings = ["max-connections=600", *(() if self.durable else _FAST), *self.settings]
        return ["--no-defaults", *place, *(f"--{setting}" for setting in settings)]

    def prepare(self):
        if is_oracle():
            argv = [binary("mysqld", "mysql-server"), *self._options(), "--initialize-insecure"]
        else:
            root = ["--auth-root-authentication-method=normal", "--skip-test-db"]
            argv = [binary("mariadb-install-db", "mariadb-server"), *self._options(), *root]
        layout = [s for s in self.settings if s.replace("_", "-").startswith(_LAYOUT)]
        self.create_data(argv, (self.durable, layout))
        # MySQL keeps a server's identity here, and makes a new one if the file is missing.
        (self.path / "data" / "auto.cnf").unlink(missing_ok=True)

    def command(self):
        program = binary("mysqld" if is_oracle() else "mariadbd", "mariadb-server")
        place = [f"--bind-address={HOST}", f"--port={self.port}", f"--socket={self.path}/socket"]
        # At a file size limit a write then fails, as on a full disk, and doesn't kill the server.
        ignoring_sigxfsz = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh"]
        return [*ignoring_sigxfsz, program, *self._options(), *place, "--loose-mysqlx=OFF"]

    def answers(self):
        try:
            self.sql("CREATE DATABASE IF NOT EXISTS tarry", database=None)
        except pymysql.OperationalError:
            return False
        return True

    def sql(self, text, params=None, database="tarry"):
        where = {"host": HOST, "port": self.port, "user": "root", "database": database}
        with pymysql.connect(**where, autocommit=True, ssl_disabled=True) as connection:
            cursor = connection.cursor()
            cursor.execute(text, params)
            return list(cursor.fetchall())
