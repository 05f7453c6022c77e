"""The "store full" fault must leave a server that works."""

import contextlib
import itertools
from types import SimpleNamespace

import pymysql
import pytest

from tests.chaos.faults import capacity
from tests.support.backends.mysql import is_oracle
from tests.support.server import HOST

pytestmark = [pytest.mark.crash, pytest.mark.soak, pytest.mark.stores("mysql")]
ONE_FILE = ("innodb-file-per-table=0", "innodb-data-file-path=ibdata1:24M:autoextend")


@pytest.mark.skipif(is_oracle(), reason="needs MariaDB: MySQL does not start after this abort")
@pytest.mark.private_server(*ONE_FILE)
def test_a_server_that_had_no_space_for_a_rollback_is_started_again(backend):
    def connect():
        where = {"host": HOST, "port": backend.port, "user": "root", "database": "tarry"}
        return pymysql.connect(**where, autocommit=True, ssl_disabled=True).cursor()

    def insert(numbers):
        for number in numbers:
            filling.execute("INSERT INTO t VALUES (%s, REPEAT('x', 3000))", (number,))

    shrinking, filling = connect(), connect()
    backend.sql("CREATE TABLE t (n INTEGER PRIMARY KEY, text VARBINARY(3000))")
    with contextlib.closing(shrinking.connection), contextlib.closing(filling.connection):
        insert(range(2000))
        shrinking.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        shrinking.execute("BEGIN")
        shrinking.execute("UPDATE t SET text = ''")
        with capacity._limit_mysql_files(SimpleNamespace(backend=backend)):
            with pytest.raises(pymysql.OperationalError, match="is full"):
                insert(itertools.count(2000))  # takes the space that the rollback needs
            with pytest.raises(pymysql.OperationalError, match="Lost connection"):
                shrinking.execute("ROLLBACK")

    assert capacity.ABORTED in backend.log()
    [(kept,)] = backend.sql("SELECT COUNT(*) FROM t WHERE n < 2000 AND text <> ''")
    assert kept in (1999, 2000)  # MariaDB loses the row that it was restoring
