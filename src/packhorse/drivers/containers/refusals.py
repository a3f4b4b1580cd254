"""Decides whether an engine's error is the machine's fault or the job's.

Podman answers most errors with status 500, so the decision has to rest on the error's text.
"""

import re

from packhorse.drivers.containers.engine import EngineError

_SHORTAGE = re.compile(
    r"no space left|disk quota exceeded|input/output error|too many open files|cannot allocate memory"
    r"|resource temporarily unavailable|already in use|already allocated",
    re.IGNORECASE,
)
_BAD_CONTAINER = re.compile(
    r"executable file|exec: |exec format error|command that was not found|no command|args must not be empty"
    r"|unable to find (user|group)|no matching entries in|chdir|workdir|working directory|not a directory"
    r"|error mounting|duplicate mount|invalid mount|memory limit|device driver|CDI",
    re.IGNORECASE,
)
_BAD_IMAGE = re.compile(
    r"invalid reference|unsupported|media ?type|cannot be used on this platform|no image found in|invalid tar header",
    re.IGNORECASE,
)
_DENIED = re.compile(r"unauthorized|(?<!permission )denied|credentials|authentication", re.IGNORECASE)
_ABSENT = re.compile(r"manifest unknown|not found|name unknown|no matching manifest", re.IGNORECASE)


def is_shortage(error: EngineError) -> bool:
    return bool(_SHORTAGE.search(str(error)))


def is_machines_at_start(error: EngineError) -> bool:
    """Return whether an error in creating or starting a container is the machine's fault.

    Status 404 means that the image has been deleted, and 409 means that the container's name is still taken.
    """
    if is_shortage(error):
        return True
    return not _BAD_CONTAINER.search(str(error)) and (error.status >= 500 or error.status in (404, 409))


def is_denied(error: EngineError) -> bool:
    return bool(_DENIED.search(str(error)))


def is_registrys_refusal(error: EngineError) -> bool:
    """Return whether the registry has answered that the image does not exist, or that this caller may not have it."""
    return not is_shortage(error) and (is_denied(error) or bool(_ABSENT.search(str(error))))


def is_machines_at_pull(error: EngineError) -> bool:
    return is_shortage(error) or not (is_registrys_refusal(error) or _BAD_IMAGE.search(str(error)))
