"""Manages the cell's key, the keyring that the key opens, and the files that a master writes from the keyring.

The key is the only thing that a master's directory must not lose. Everything else is sealed in the database.
"""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from packhorse.cell.cell import Cell
from packhorse.files import SetupError, write_private
from packhorse.logbook import event
from packhorse.master.crypto.authority import Authority, new_authority
from packhorse.master.crypto.vault import KEY_BYTES, Vault, WrongKeyError
from packhorse.model.access import ADMIN, JOIN, Credential
from packhorse.model.change import Keyring
from packhorse.model.event import RotateKeyring
from packhorse.wire.settings import ClientSettings
from packhorse.wire.tokens import JoinToken, digest, new_token

KEY_FILE = "secrets.key"
_LABEL = "keyring"

log = logging.getLogger(__name__)


class KeyringContents(Struct, frozen=True):
    """What the keyring holds: the certificate authority, the join token and the first operator's token."""

    authority: bytes  # its key and certificate, in PEM
    tokens: dict[str, str]  # by subject

    def text_of(self, subject: str) -> str:
        """Return a token as a user sees it. The join token also identifies the certificate authority."""
        token = self.tokens[subject]
        return str(JoinToken(token, Authority(self.authority).der)) if subject == JOIN else token


def open_keyring(key: bytes, keyring: Keyring) -> KeyringContents:
    return msgspec.json.decode(Vault(key).open(_LABEL, keyring.sealed), type=KeyringContents)


class Keys:
    """One master's copy of the cell's key, and of the keyring's contents once they are unlocked."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self.path = home / KEY_FILE
        self._vault: Vault | None = None
        self.contents: KeyringContents | None = None
        self._written: tuple[object, ...] = ()
        self.look_again()

    def look_again(self) -> None:
        """Read the key from its file, if the file exists."""
        with contextlib.suppress(FileNotFoundError), self._explaining_wrong_key():
            self._vault = Vault(self.path.read_bytes())

    @property
    def has_key(self) -> bool:
        return self._vault is not None

    @property
    def vault(self) -> Vault:
        if self._vault is None:
            raise SetupError(f"{self.path} is missing; copy it from a master of the cell, or from where it is kept")
        return self._vault

    def keep(self, key: bytes) -> None:
        write_private(self.path, key)
        self._vault = Vault(key)

    def unlock(self, keyring: Keyring) -> None:
        with self._explaining_wrong_key():
            self.contents = open_keyring(self.vault.key, keyring)

    def repairs(self, cell: Cell) -> RotateKeyring | None:
        """Return the event, if any, that a new leader must apply to have a valid keyring.

        The event creates a new cell's keyring, or replaces the keyring's revoked tokens.
        """
        if cell.keyring is None:
            return self._rekey(self._first_keyring(cell), cell, ())
        self.unlock(cell.keyring)
        return rekey if (rekey := self.rotation(cell, ())).credentials else None

    def rotation(self, cell: Cell, subjects: Sequence[str]) -> RotateKeyring:
        """Return an event that replaces these tokens of the keyring, or its revoked tokens if none is named."""
        assert cell.keyring, "a leader has one"
        return self._rekey(open_keyring(self.vault.key, cell.keyring), cell, subjects)

    def write_files(self, urls: Sequence[str]) -> None:
        """Write `ca.pem`, `join-token` and `client.toml` if their contents have changed.

        The first URL is this master's.
        """
        if self.contents is None or self._written == (state := (self.contents, *urls)):
            return
        authority = Authority(self.contents.authority)
        tokens = self.contents.tokens
        ca_file = self._home / "ca.pem"
        self._written = state
        try:
            write_private(ca_file, authority.pem)
            write_private(self._home / "join-token", f"{self.contents.text_of(JOIN)}\n".encode())
            settings = ClientSettings(urls[0], tokens[ADMIN], str(ca_file), other_urls=tuple(urls[1:]))
            settings.save(self._home / "client.toml")
        except OSError as error:
            log.error(
                "cannot write the files in %s: %s",
                self._home,
                error.strerror,
                extra=event("file.failed", path=self._home),
            )

    def _first_keyring(self, cell: Cell) -> KeyringContents:
        """Create the key and the certificate authority of a new cell."""
        if cell.credentials:  # A new authority would shut out every agent and client that has one of these tokens.
            raise SetupError(
                "this cell has tokens but no keyring, so its upgrade to format 0008 is unfinished; "
                "run a master of commit e862d5f on it until that master leads"
            )
        if self.has_key and (self._home / "ca.pem").exists():
            raise SetupError(
                f"{self._home} belongs to a cell, and this database is empty; check --database, restore a backup "
                "into it, or choose another --dir for a new cell"
            )
        self.keep(self._vault.key if self._vault else os.urandom(KEY_BYTES))
        return KeyringContents(new_authority(), {})

    def _rekey(self, contents: KeyringContents, cell: Cell, subjects: Sequence[str]) -> RotateKeyring:
        revoked = [each for each in (ADMIN, JOIN) if digest(contents.tokens.get(each, "")) not in cell.holders]
        fresh = {subject: new_token(subject[0]) for subject in subjects or revoked}
        contents = structs.replace(contents, tokens=contents.tokens | fresh)
        credentials = [Credential(subject=subject, digest=digest(token)) for subject, token in fresh.items()]
        return RotateKeyring(Keyring(self.vault.seal(_LABEL, msgspec.json.encode(contents))), credentials)

    @contextlib.contextmanager
    def _explaining_wrong_key(self) -> Iterator[None]:
        try:
            yield
        except WrongKeyError:
            raise SetupError(
                f"{self.path} is not the key to this database's cell; check --dir and --database, or restore the key"
            ) from None
