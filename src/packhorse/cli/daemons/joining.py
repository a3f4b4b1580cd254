"""Defines the types of the options with which a real or fake machine joins a cell."""

from urllib.parse import urlsplit

from packhorse.cli.terminal.options import Parsed
from packhorse.formats.schema.text import read_text
from packhorse.wire.tokens import JoinToken


def _urls(text: str) -> list[str]:
    urls = [each.strip().rstrip("/") for each in text.split(",")]
    for url in urls:
        parts = urlsplit(url)
        if parts.scheme != "https" or not parts.hostname or not parts.port or parts.path:
            raise ValueError(f"{url!r} is not a master's address; write https://HOST:PORT")
    return urls


URLS = Parsed("url[,url]", _urls)
TOKEN_FILE = Parsed("file", lambda path: JoinToken.parse(read_text(path, 65_536)))
