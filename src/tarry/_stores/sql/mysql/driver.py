"""The only place that uses private parts of PyMySQL. It has no public way to do these things."""

import ssl

import pymysql


class PyMySQLConnection(pymysql.connections.Connection):
    def set_timeout(self, seconds: float) -> None:
        """Limit each of the following reads and writes."""
        self._read_timeout = self._write_timeout = seconds

    def fileno(self) -> int:
        return int(self._sock.fileno())  # type: ignore[attr-defined]

    def _create_ssl_ctx(self, sslp: object) -> ssl.SSLContext:
        if isinstance(sslp, ssl.SSLContext):
            return sslp
        # TLS is only preferred, so nothing is verified. PyMySQL would still load all of the
        # system's certificates, which takes far longer than connecting.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
