"""Runs `packhorse doctor` in this process, which is quick."""

import json

from click.testing import CliRunner

from packhorse.cli.main import packhorse


def doctor(*arguments, config=None):
    """Its findings, once it is seen that the exit status agrees with them and that each fault has a fix."""
    env = {"PACKHORSE_CONFIG": config and str(config)}
    done = CliRunner().invoke(packhorse, ["doctor", "--json", *map(str, arguments)], env=env, catch_exceptions=False)
    found = json.loads(done.stdout)
    assert done.exit_code == bool(statuses(found, "failed"))
    assert all(each["fix"] for each in found if each["status"] in ("warning", "failed"))
    return found


def statuses(found, status):
    return {each["check"] for each in found if each["status"] == status}


def said(found, check, status=None):
    return "\n".join(each["message"] for each in found if each["check"] == check and status in (None, each["status"]))
