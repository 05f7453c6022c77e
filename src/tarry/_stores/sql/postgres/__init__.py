"""The PostgreSQL store, on psycopg 3."""

from tarry._stores.sql.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
