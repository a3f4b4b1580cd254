"""What a real master exposes, against the docs, the example alerts and Prometheus's own linter."""

import re
import subprocess
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from packhorse.model.priority import Band
from tests.rigs.prometheus import is_installed
from tests.rigs.real import need


@pytest.fixture(scope="module")
def scrape(cell):
    return cell.get("/metrics")


def exposed(scrape):
    """A family is there even while it has no series."""
    names = re.findall(r"^# TYPE (packhorse_\w+) ", scrape, re.M)
    return {name for name in names if not name.endswith("_created")}


def documented():
    table = Path("docs/reference/metrics.md").read_text().partition("## Metrics")[2].partition("\n## ")[0]
    first_cells = " ".join(line.split("|")[1] for line in table.splitlines() if line.startswith("| `"))
    found = re.findall(r"`(packhorse_\w+)(?:\{([\w,]+)\})?`", first_cells)
    return {name: set(filter(None, labels.split(","))) for name, labels in found}


def test_the_table_has_every_metric_and_no_other_with_its_labels(scrape):
    table = documented()
    assert table.keys() == exposed(scrape)
    for sample in (each for family in text_string_to_metric_families(scrape) for each in family.samples):
        if (name := sample.name.removesuffix("_count")) in table:
            assert sample.labels.keys() == table[name], name


def test_every_metric_and_band_that_an_alert_names_exists(scrape):
    groups = YAML(typ="safe").load(Path("deploy/alerts.yml"))["groups"]
    expressions = " ".join(rule["expr"] for group in groups for rule in group["rules"])
    assert {each.removesuffix("_bucket") for each in re.findall(r"packhorse_\w+", expressions)} <= exposed(scrape)
    assert set("|".join(re.findall(r'band=~?"(.*?)"', expressions)).split("|")) <= set(Band)
    for series in re.findall(r'packhorse_\w+\{\w+="\w+"\}', expressions):
        assert series in scrape


def test_the_certificates_expiry_is_that_of_the_usual_life(scrape):
    expiry_s = float(re.search(r"^packhorse_certificate_expiry_timestamp_seconds (.+)", scrape, re.M)[1])
    assert 89 < (expiry_s - time.time()) / 86_400 <= 90


def test_promtool_finds_no_fault(scrape):
    need(is_installed(), "Prometheus")
    done = subprocess.run(["promtool", "check", "metrics"], input=scrape, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
