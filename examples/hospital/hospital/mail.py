"""Sending email from a job."""

import mimetypes
import smtplib
import ssl
from email.message import EmailMessage
from email.utils import formatdate
from urllib.parse import unquote, urlsplit

import tarry
from hospital import settings


def send(to: str, subject: str, text: str, attachment: tarry.File | None = None) -> None:
    """Raises while the server is down, so the job is retried."""
    message = EmailMessage()
    message["From"] = "Sample Hospital <noreply@example.com>"
    message["To"], message["Subject"], message["Date"] = to, subject, formatdate()
    # The same on every attempt, so a mailbox can drop the copy that a crash may cause.
    message["Message-ID"] = f"<{tarry.current().id}@example.com>"
    message.set_content(text, cte="quoted-printable")
    if attachment:
        kind = mimetypes.guess_type(attachment.name)[0] or "application/octet-stream"
        with attachment.open() as stream:
            message.add_attachment(stream.read(), *kind.split("/"), filename=attachment.name)

    url = urlsplit(settings.required("HOSPITAL_SMTP_URL"))
    with smtplib.SMTP(url.hostname or "", url.port or 25, timeout=30) as server:
        if url.username:
            server.starttls(context=ssl.create_default_context())
            server.login(unquote(url.username), unquote(url.password or ""))
        server.send_message(message)
