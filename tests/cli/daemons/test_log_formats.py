import ast
import json
import logging
import re
import sys
from pathlib import Path

import pytest

from packhorse.cli.daemons.log_formats import JsonFormat, TextFormat
from packhorse.logbook import OTHER, event
from packhorse.model.job import JobKey
from packhorse.wire.tokens import new_token

FORGERY = "x\n2026-01-01 00:00:00 INFO leading, in epoch 9\r\x1b[2K\u2028\x85\ud800"


def record(text, **fields):
    try:
        raise ValueError(text)
    except ValueError:
        extra = event("test.failed", **fields)
        return logging.getLogger("a").makeRecord("a", logging.ERROR, "", 0, "%s!", (text,), sys.exc_info(), extra=extra)


@pytest.mark.parametrize("text", [FORGERY, "".join(map(chr, range(0x2100))), '"}\n{"%s\\'], ids=len)
def test_no_text_can_begin_a_line_of_its_own(text):
    first, *rest = TextFormat().format(record(text)).splitlines()
    assert first.endswith("!")
    assert all(line.startswith("    ") and "\x1b" not in line for line in rest)
    (line,) = JsonFormat({}).format(record(text, machine=text)).splitlines()
    assert line.isascii()
    assert json.loads(line)["machine"] == text


def test_json_has_the_fields_of_the_line_and_of_the_process():
    made = record("no", job=JobKey("team", "web"), task=0, machine=None, level="forged")
    made.created = 1.5
    line = json.loads(JsonFormat({"scheduler": "s"}).format(made))
    assert line.pop("traceback").endswith("ValueError: no")
    assert line == {
        "time": "1970-01-01T00:00:01.500Z",
        "level": "error",
        "logger": "a",
        "event": "test.failed",
        "message": "no!",
        "scheduler": "s",
        "namespace": "team",
        "job": "web",
        "task": 0,
    }


def test_what_an_error_quotes_of_a_secret_is_hidden():
    token = new_token("u")
    text = f"Bearer {token}, postgresql://me:hu@sh@db/cell and https://store/app.tgz?signature=hush: 404"
    for each in (TextFormat(), JsonFormat({})):
        line = each.format(record(text, url=text))
        assert token not in line
        assert "hush" not in line
        assert "phu_[hidden], postgresql://me:[hidden]@db/cell and https://store/app.tgz?[hidden]: 404" in line


def test_the_documented_events_are_those_of_the_source():
    sources = (text for path in Path("src").rglob("*.py") if "logbook" in (text := path.read_text()))
    calls = (node for text in sources for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
    keys = {call.args[0].value for call in calls if ast.unparse(call.func) in ("event", "logbook.event")}
    table = Path("docs/reference/metrics.md").read_text().partition("| Event |")[2].partition("\n\n")[0]
    first_cells = " ".join(line.split("|")[1] for line in table.splitlines()[2:])
    assert set(re.findall(r"`([\w.]+)`", first_cells)) == keys | {OTHER}
