"""Sending a file by SFTP."""

import posixpath
from urllib.parse import unquote, urlsplit

import asyncssh

import tarry
from hospital import settings


async def upload(file: tarry.File) -> None:
    """The receiver never sees half a file: it gets its name only once it is whole."""
    url = urlsplit(settings.required("HOSPITAL_SFTP_URL"))
    path = posixpath.join(unquote(url.path), file.name)
    try:
        connection = await asyncssh.connect(
            url.hostname or "",
            url.port or 22,
            username=unquote(url.username or ""),
            password=unquote(url.password or ""),
            known_hosts=settings.required("HOSPITAL_KNOWN_HOSTS"),
            client_keys=None,  # these two keep ~/.ssh and the agent out of it
            config=None,
            connect_timeout=60,
            keepalive_interval=30,
        )
    except (asyncssh.HostKeyNotVerifiable, asyncssh.PermissionDenied) as error:
        # Only a person can fix this. `tarry replay` then resumes at the upload.
        raise tarry.Abort(f"SFTP to {url.hostname}: {error}") from error
    async with connection, connection.start_sftp_client() as client:
        async with client.open(f"{path}.part", "wb") as remote:
            async for chunk in file.achunks():
                await remote.write(chunk)
        await client.posix_rename(f"{path}.part", path)  # replaces the file of an earlier attempt
