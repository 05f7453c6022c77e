"""The SQLite store, in a file or in memory."""

from tarry._stores.sql.sqlite.store import MemoryStore, SQLiteStore

__all__ = ["MemoryStore", "SQLiteStore"]
