"""Sending a file by SFTP."""

import os
import posixpath
from urllib.parse import unquote, urlsplit

import asyncssh

import tarry
from hospital import settings
from hospital.errors import Outage, Refused


async def upload(file: tarry.File) -> None:
    """Only a person can fix a refusal. `tarry replay` then resumes the job at its upload."""
    try:
        await _upload(file)
    except asyncssh.HostKeyNotVerifiable as error:
        raise Refused("The SFTP server's host key is not the one that we trust.") from error
    except asyncssh.PermissionDenied as error:
        raise Refused("The SFTP server refused our user name, password or key.") from error
    except (asyncssh.SFTPNoSuchFile, asyncssh.SFTPPermissionDenied) as error:
        raise Refused("The SFTP folder does not exist, or we may not write to it.") from error
    except (asyncssh.Error, OSError) as error:
        raise Outage(f"The upload by SFTP failed: {str(error) or 'no answer'}.") from error


async def _upload(file: tarry.File) -> None:
    """The receiver never sees half a file: it gets its name only once it is whole."""
    url = urlsplit(settings.required("HOSPITAL_SFTP_URL"))
    path = posixpath.join(unquote(url.path), file.name)
    connecting = asyncssh.connect(
        url.hostname or "",
        url.port or 22,
        username=unquote(url.username or ""),
        password=url.password and unquote(url.password),
        known_hosts=settings.required("HOSPITAL_KNOWN_HOSTS"),
        client_keys=os.environ.get("HOSPITAL_SFTP_KEY") or None,
        agent_path=None,  # these two keep the agent and ~/.ssh out of it
        config=None,
        connect_timeout=60,
        keepalive_interval=30,
    )
    async with connecting as connection, connection.start_sftp_client() as client:
        async with client.open(f"{path}.part", "wb") as remote:
            async for chunk in file.achunks():
                await remote.write(chunk)
        await client.posix_rename(f"{path}.part", path)  # replaces the file of an earlier attempt
