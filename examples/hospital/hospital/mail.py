"""Sending email. It is always a job of its own, so a mail server's trouble holds up nothing."""

import mimetypes
import smtplib
import ssl
from email.message import EmailMessage
from email.utils import formatdate
from urllib.parse import unquote, urlsplit

import tarry
from hospital import settings
from hospital.core import WEEK, app
from hospital.errors import Outage, Refused


@app.task(queue="mail", keep=WEEK, hide_args=["text"])
def send(to: str, subject: str, text: str, attachment: tarry.File | None = None) -> None:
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
    try:
        _deliver(message)
    except smtplib.SMTPRecipientsRefused as error:
        raise _refusal(*error.recipients.popitem()[1]) from error
    except smtplib.SMTPResponseException as error:
        raise _refusal(error.smtp_code, error.smtp_error) from error
    except (ssl.SSLCertVerificationError, smtplib.SMTPNotSupportedError) as error:
        raise Outage("The mail server offers no secure connection that we trust.") from error
    except OSError as error:
        raise Outage("The mail server does not answer.") from error


def _deliver(message: EmailMessage) -> None:
    url = urlsplit(settings.required("HOSPITAL_SMTP_URL"))
    with smtplib.SMTP(url.hostname or "", url.port or 25, timeout=30) as server:
        if url.username:
            server.starttls(context=ssl.create_default_context())
            server.login(unquote(url.username), unquote(url.password or ""))
        server.send_message(message)


def _refusal(code: int, reply: bytes | str) -> Exception:
    """In SMTP, 4xx means "later" and 5xx means "never"."""
    text = reply.decode(errors="replace") if isinstance(reply, bytes) else reply
    return (Refused if code >= 500 else Outage)(f'The mail server said "{code} {text[:200]}".')
