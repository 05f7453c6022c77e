"""Real servers that stand in for other people's: SMTP, SFTP, the central API and the partner."""

import asyncio
import secrets
import signal
import sys
import threading
import time
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import asyncssh
from aiosmtpd.smtp import SMTP

from hospital.local.upstream import SECRET, Upstream

T = TypeVar("T")


class _Sink:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.refusal: str | None = None  # such as "451 Try again later"

    async def handle_DATA(self, server: SMTP, session: Any, envelope: Any) -> str:
        if self.refusal:
            return self.refusal
        part = self.folder / f"{time.time_ns()}.part"
        part.write_bytes(envelope.original_content)
        part.rename(part.with_suffix(".eml"))
        return "250 OK"


class _Login(asyncssh.SSHServer):
    def __init__(self, password: str) -> None:
        self._password = password

    def password_auth_supported(self) -> bool:
        return True

    def validate_password(self, username: str, password: str) -> bool:
        return secrets.compare_digest(password.encode(), self._password.encode())


class StandIns:
    """Mail lands in `folder`/mail, and uploads in `folder`/sftp. `settings` tells the app where."""

    def __init__(self, folder: Path, host: str = "127.0.0.1") -> None:
        self._folder, self._host = folder, host
        self.mailbox, self.uploads = folder / "mail", folder / "sftp"
        self.smtp = _Sink(self.mailbox)

    def __enter__(self) -> Self:
        for folder in (self.mailbox, self.uploads):
            folder.mkdir(parents=True, exist_ok=True)
        self.upstream = Upstream(self._host)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self.upstream.serve_forever, args=[0.05], daemon=True).start()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.settings = self._run(self._listen())
        return self

    async def _listen(self) -> dict[str, str]:
        host, password = self._host, secrets.token_hex(16)
        key = asyncssh.generate_private_key("ssh-ed25519")
        self._smtp = await self._loop.create_server(
            partial(SMTP, self.smtp, hostname=host), host, 0
        )
        self._sftp = await asyncssh.listen(
            host,
            0,
            server_factory=partial(_Login, password),
            server_host_keys=[key],
            sftp_factory=partial(asyncssh.SFTPServer, chroot=bytes(self.uploads)),
            gss_host=None,
        )
        sftp_port, known_hosts = self._sftp.get_port(), self._folder / "known_hosts"
        known_hosts.write_bytes(f"[{host}]:{sftp_port} ".encode() + key.export_public_key())
        upstream = f"http://{host}:{self.upstream.server_port}"
        return {
            "HOSPITAL_SMTP_URL": f"smtp://{host}:{self._smtp.sockets[0].getsockname()[1]}",
            "HOSPITAL_SFTP_URL": f"sftp://roster:{password}@{host}:{sftp_port}/",
            "HOSPITAL_KNOWN_HOSTS": str(known_hosts),
            "HOSPITAL_CENTRAL_URL": f"{upstream}/central",
            "HOSPITAL_CENTRAL_SECRET": SECRET,
            "HOSPITAL_PARTNER_URL": f"{upstream}/partner",
        }

    async def _close(self) -> None:
        self._smtp.close()
        self._sftp.close()
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def __exit__(self, *_: object) -> None:
        self.upstream.shutdown()
        self.upstream.server_close()
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


if __name__ == "__main__":  # for compose.yaml: FOLDER HOST
    with StandIns(Path(sys.argv[1]), sys.argv[2]) as running:
        lines = (f"export {name}={value}\n" for name, value in running.settings.items())
        Path(sys.argv[1], "settings.sh").write_text("".join(lines))
        signal.pause()
