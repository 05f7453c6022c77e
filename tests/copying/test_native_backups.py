"""The commands of docs/stores/backup.md give a store on which all work goes on."""

import contextlib
import os
import re
import shutil
import subprocess

import pytest

from tests.copying.clinic import Clinic
from tests.support import backends
from tests.support.cluster import ROOT
from tests.support.redis_servers import RedisServer
from tests.support.server import HOST, binary

SECTIONS = {
    "sqlite": ("SQLite", "sqlite3", "sqlite3"),
    "postgres": ("PostgreSQL", "pg_dump", "postgresql"),
    "mysql": ("MySQL and MariaDB", "mariadb-dump", "mariadb-client"),
    "redis": ("Redis and Valkey", "redis-cli", "redis-tools"),
}


@pytest.mark.soak
@pytest.mark.private_server
@pytest.mark.stores(*SECTIONS)
def test_a_restored_backup_finishes_its_work(kind, backend, tmp_path):
    title, program, package = SECTIONS[kind]
    binary(program, package)
    page = (ROOT / "docs/stores/backup.md").read_text("utf-8")
    script = re.search(rf"## {title}\n\n```sh\n(.*?)```", page, re.DOTALL)[1]
    url, ran = backend.url, []
    with contextlib.ExitStack() as stack:
        if kind == "sqlite":
            url, new_url = (f"sqlite:///{tmp_path}/{name}.db" for name in ("tarry", "new"))
        elif kind == "mysql":
            backend.sql("CREATE DATABASE restored")
            new_url = url.removesuffix("tarry") + "restored"
            login = f"--no-defaults -h {HOST} -P {backend.port} -u root"
            script = re.sub(r"(?m)^\S+", rf"\g<0> {login}", script).replace("hospital", "tarry")
        else:
            new = RedisServer("appendonly no") if kind == "redis" else backends.backend(kind)
            new_url = stack.enter_context(new).url
        source = Clinic(url, "default", ran)
        stack.callback(source.app.close)
        ids = source.begin()

        env = os.environ | {"URL": url, "NEW_URL": new_url}
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, check=True)
        if kind == "redis":
            new.kill()
            shutil.copy(tmp_path / "dump.rdb", new.path)
            new.start()
            new.ask("CONFIG", "SET", "appendonly", "yes")

        target = Clinic(new_url, "default", ran)
        stack.callback(target.app.close)
        target.finish(ids)
