"""Exchanges the join token for a credential that is valid for this machine only."""

import http.client
import socket
import ssl
from urllib.parse import urlsplit

import msgspec

from packhorse.agent.state import AgentState, Identity
from packhorse.files import SetupError
from packhorse.wire.link import JOIN_PATH, JoinRequest
from packhorse.wire.tokens import JoinToken, digest, new_token


def settle_identity(state: AgentState, token: JoinToken | None, name: str | None) -> Identity:
    """Return the agent's saved identity, or create one.

    The credential is saved before it is sent to the master, so an interrupted join can be repeated.
    """
    known = state.identity()
    if known and known.enrolled:
        if token and token.authority_der != known.authority_der:
            raise SetupError(f"{state.home} belongs to another cell than this join token; choose another --dir")
        if name and name != known.machine:
            raise SetupError(f"{state.home} belongs to the machine {known.machine}; choose another --dir")
        return known
    if token is None:
        raise SetupError("a new agent needs --token-file: a copy of the join-token file in the master's directory")
    identity = Identity(
        machine=name or (known.machine if known else socket.gethostname()),
        credential=known.credential if known else new_token("m"),
        authority_der=token.authority_der,
    )
    state.save_identity(identity)
    return identity


def connection_to(url: str, context: ssl.SSLContext) -> http.client.HTTPSConnection:
    return http.client.HTTPSConnection(urlsplit(url).netloc, timeout=10, context=context)


def enrol(connection: http.client.HTTPSConnection, token: JoinToken, identity: Identity) -> None:
    """Register the credential with the master. Raises OSError if trying again may help, and SetupError if not."""
    body = msgspec.json.encode(JoinRequest(identity.machine, digest(identity.credential)))
    headers = {"Authorization": f"Bearer {token.secret}", "Content-Type": "application/json"}
    try:
        connection.request("POST", JOIN_PATH, body, headers)
        reply = connection.getresponse()
        text = reply.read()
    except http.client.HTTPException as error:
        raise ConnectionError(repr(error)) from error
    if reply.status >= 500 or reply.status == 429:
        raise ConnectionError(f"the master answered {reply.status}")
    if reply.status in (401, 403):
        raise SetupError("the master refused the join token; copy its join-token file again")
    if reply.status >= 300:
        raise SetupError(msgspec.json.decode(text)["error"])
