"""MariaDB with stock durability, or MySQL if $TARRY_TEST_BIN holds that instead."""

import os
from pathlib import Path

import pymysql

from tests.support.server import HOST, Server, binary


def is_oracle():
    folder = os.environ.get("TARRY_TEST_BIN")
    return bool(folder) and Path(folder, "mysqld").exists() and not any(Path(folder).glob("maria*"))


class Backend(Server):
    account = "mysql"
    settings = ()

    @property
    def url(self):
        return f"mysql://root@{HOST}:{self.port}/tarry"

    def _options(self):
        place = [f"--datadir={self.path}/data", f"--tmpdir={self.path}"]
        return ["--no-defaults", *place, *(f"--{setting}" for setting in self.settings)]

    def prepare(self):
        if is_oracle():
            self.run([binary("mysqld", "mysql-server"), *self._options(), "--initialize-insecure"])
        else:
            root = ["--auth-root-authentication-method=normal", "--skip-test-db"]
            self.run([binary("mariadb-install-db", "mariadb-server"), *self._options(), *root])

    def command(self):
        program = binary("mysqld" if is_oracle() else "mariadbd", "mariadb-server")
        place = [f"--bind-address={HOST}", f"--port={self.port}", f"--socket={self.path}/socket"]
        return [program, *self._options(), *place, "--loose-mysqlx=OFF", "--max-connections=300"]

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
