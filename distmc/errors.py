"""User-facing exceptions, and sanitization of user-facing text."""

import re

_CREDENTIALS = re.compile(r"(?<=://)[^/\s:]*:(?!\d*/)\S*(?=@)")
_QUERY = re.compile(r"""(://[^\s?]*\?)[^\s=/'"]*=[^\s'"]*?(?=[:;,]?(?:[\s'"]|$))""")


def redact_secrets(text: str) -> str:
    """Mask the credentials and query strings of URLs in `text`; a query may hold a signature."""
    return _QUERY.sub(r"\1***", _CREDENTIALS.sub("***", text))


def escape_unprintable(text: str) -> str:
    """Escape the non-printable characters in `text`, so that a terminal cannot interpret them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class DistmcError(Exception):
    """Base class of user-facing errors, such as invalid input or settings.

    The message names the cause, with URL secrets masked. The CLI exits with status 2.
    """

    def __init__(self, message: str) -> None:
        super().__init__(redact_secrets(message))


class DivergedError(DistmcError):
    """The training loss is not finite. A retry with the same settings would diverge again."""


class ResourceError(DistmcError):
    """A disk, object store or cluster failed, independently of the model's settings."""


class CorruptFileError(ResourceError):
    """A stored file is missing or does not match its checksum."""
