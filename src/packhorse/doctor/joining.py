"""Checks that an agent can reach its masters, and that they would accept it."""

from collections.abc import Sequence

from packhorse.agent.state import Identity
from packhorse.doctor.dates import FIX_AUTHORITY, check_certificate
from packhorse.doctor.finding import Finding, Severity
from packhorse.doctor.masters import check_masters, fetch
from packhorse.wire.link import JOIN_PATH, LINK_PATH
from packhorse.wire.tokens import JoinToken, pinned_context


def check_joining(
    urls: Sequence[str], token: JoinToken | None, identity: Identity | None, timeout_s: float
) -> list[Finding]:
    """Check the masters, and try the agent's credential or, if the agent has not enrolled, the join token."""
    if identity and identity.enrolled:
        if token and token.authority_der != identity.authority_der:
            message = f"the machine {identity.machine} belongs to another cell than this join token"
            return [Finding("token", Severity.FAILED, message, "Choose another --dir, or that cell's token.")]
        authority, secret, path = identity.authority_der, identity.credential, LINK_PATH
        what = f"the credential of {identity.machine}"
        fix = "Stop its tasks with --stop-tasks; join with a new --dir."
    elif token:
        authority, secret, path = token.authority_der, token.secret, JOIN_PATH
        what = "the join token"
        fix = "Copy join-token from a master's directory again."
    else:
        return check_masters(urls, None, timeout_s).findings
    context = pinned_context(authority)
    findings, serving = check_masters(urls, context, timeout_s)
    findings.insert(0, check_certificate("the cell's authority", authority, FIX_AUTHORITY))
    if not serving:
        return findings
    try:
        # The master checks the token before it rejects a GET on this route. The request therefore tests the token,
        # but enrols no machine and does not replace a running agent's connection.
        status = fetch(serving[0], path, context, timeout_s, secret).status
    except OSError:
        status = 503
    if status in (401, 403):
        return [*findings, Finding("token", Severity.FAILED, f"the master refuses {what}", fix)]
    if status == 429 or status >= 500:
        return [*findings, Finding("token", Severity.WARNING, f"the master was too busy to try {what}", "Try again.")]
    return [*findings, Finding("token", Severity.OK, f"the master accepts {what}")]
