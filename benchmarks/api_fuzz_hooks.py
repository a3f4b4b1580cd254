"""Hooks that steer schemathesis towards objects that exist, and away from requests that wait.

Schemathesis loads this module into its own environment.
"""

import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

TALLY_VARIABLE = "PACKHORSE_FUZZ_TALLY"
OWN_TOKENS = "the-fuzzer", "the-stocker"
MACHINES, HOSTS = ("fake-0", "fake-1", "fake-2"), "kvm"
JOBS: tuple[dict[str, Any], ...] = (
    {"name": "web", "command": "serve", "replicas": 3, "ports": {"http": {}}, "update": {"canary": 1}},
    {"name": "crunch", "kind": "batch", "command": "work", "replicas": 2, "volumes": {"data": "data"}},
    {"name": "waits", "command": "serve", "constraints": ["zone = nowhere"]},
    {"name": "outside", "command": "serve", "replicas": 2, "scheduler": "outsider"},
)

_JOB_NAMES = [*(each["name"] for each in JOBS), "guest", "resize"]
_MACHINE_NAMES = [*MACHINES, f"{HOSTS}-0", f"{HOSTS}-1"]
_REAL: dict[str, Sequence[Any]] = {
    "namespace": ["default", "default", "default", "team"],
    **dict.fromkeys(("name", "job", "function"), _JOB_NAMES),
    **dict.fromkeys(("machine", "host"), _MACHINE_NAMES),
    **dict.fromkeys(("task", "index"), (0, 1)),
    "machines": [[each] for each in _MACHINE_NAMES],
    "namespaces": [["default"], ["team"]],
    **dict.fromkeys(("offer", "lease"), range(1, 40)),
    "scheduler": ["outsider", "framework"],
    "url": ["http://127.0.0.1:9/hook"],
}
_NAMES_UNDER = {"/v1/leases": ["resize"], "/v1/vms": ["guest"], "/v1/tokens": ["join", "admin", "another"]}
_NAMES_UNDER |= {"/v1/schedulers": ["outsider"], "/v1/namespaces": ["password", "team"]}
_SMALL = {"resources": {"cpu": 0.1, "memory": "64Mi"}}
_STREAMS = "text/event-stream", "application/x-ndjson"


def _steer(values: Any, dice: random.Random, share: float, real: dict[str, Sequence[Any]]) -> None:
    if isinstance(values, list):
        for each in values:
            _steer(each, dice, share, real)
    elif isinstance(values, dict):
        for key, value in values.items():
            if key in real and dice.random() < share:
                values[key] = dice.choice(real[key])
            elif key in ("wait", "wait_s") and _is_a_wait(value):
                values[key] = 0.01
            else:
                _steer(value, dice, share, real)


def _thinned(job: Any, dice: random.Random, sound: dict[str, Any]) -> Any:
    """Keep only a few random fields on top of a valid job. Dozens of them always break some rule across fields."""
    if not isinstance(job, dict) or dice.random() < 0.2:
        return job
    kept = dice.sample(list(job), min(len(job), dice.randint(1, 3)))
    return {"name": f"fuzzed-{dice.randrange(20)}"} | sound | {name: job[name] for name in kept}


def _thin_jobs(case: Any, dice: random.Random) -> None:
    if case.path in ("/v1/leases", "/v1/vms"):
        case.body = _thinned(case.body, dice, _SMALL)
    for name in ("jobs", "run", "fit") if isinstance(case.body, dict) else ():
        if isinstance(jobs := case.body.get(name), list) and case.path in ("/v1/jobs", "/v1/plan", "/v1/what-if"):
            sound = {"command": "serve", "kind": dice.choice(("service", "batch"))}
            case.body[name] = [_thinned(each, dice, sound) for each in jobs[:2] or [{}]]


def _is_a_wait(value: Any) -> bool:
    try:
        return 0 < float(value) <= 60
    except (TypeError, ValueError, OverflowError):
        return False


def _cut_short(response: Any, **_: Any) -> None:
    """Keep only the first piece of a stream, since the stream never ends."""
    if response.headers.get("content-type", "").startswith(_STREAMS):
        response._content, response._content_consumed = next(response.iter_content(None), b""), True
        response.raw.close()


def before_call(context: Any, case: Any, kwargs: dict[str, Any]) -> None:
    dice, path = random.Random(ascii((case.path, case.path_parameters, case.query, case.body))), case.path
    names = next((names for prefix, names in _NAMES_UNDER.items() if path.startswith(prefix)), _JOB_NAMES)
    _steer(case.path_parameters, dice, 0.8, _REAL | {"name": names})
    _steer([case.query, case.body], dice, 0.6, _REAL | {"name": names})
    _thin_jobs(case, dice)
    named = case.path_parameters or {}
    if path.startswith("/v1/tokens/") and named.get("name") in OWN_TOKENS:
        named["name"] = "another"
    if "/exec" in path and named.get("name") in ("web", "crunch"):  # a fake agent would let it wait for 15 s
        named["name"] = "waits"
    if path.startswith("/v1/discovery") and isinstance(case.query, dict):
        case.query.setdefault("wait", 0.01)
    if path == "/v1/machines/remove" and isinstance(case.body, dict) and case.body.get("machine") in MACHINES:
        case.body["machine"] = f"{HOSTS}-1"  # the fleet would end with any of its agents
    kwargs["hooks"] = {"response": _cut_short}


def after_call(context: Any, case: Any, response: Any) -> None:
    with Path(os.environ[TALLY_VARIABLE]).open("a") as tally:
        tally.write(f"{response.status_code} {case.operation.label}\n")


if TALLY_VARIABLE in os.environ:
    import schemathesis

    for hook in (before_call, after_call):
        schemathesis.hook(hook)
