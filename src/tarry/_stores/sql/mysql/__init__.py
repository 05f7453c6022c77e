"""The MySQL and MariaDB store, on PyMySQL."""

from tarry._stores.sql.mysql.store import MySQLStore

__all__ = ["MySQLStore"]
