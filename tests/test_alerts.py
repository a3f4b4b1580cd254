"""The example alerts, under Prometheus's own tool. `real/test_metrics.py` holds their metrics to a master's."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.rigs.prometheus import is_installed
from tests.rigs.real import need

ALERTS = Path("deploy/alerts.yml").resolve()
RULES = {rule["alert"]: rule for group in YAML(typ="safe").load(ALERTS)["groups"] for rule in group["rules"]}
MINUTES, DAY_S = 380, 86_400


def held(value):
    return f"{value}x{MINUTES}"


def rising(step):
    return f"0+{step}x{MINUTES}"


def commits(quick, slow):
    counts = {"0.25": quick, "1.0": quick + slow, "+Inf": quick + slow}
    return {f'packhorse_commit_seconds_bucket{{le="{le}"}}': rising(count) for le, count in counts.items()}


def compliance(ratio, intervals=5000):
    return {
        'packhorse_compliance_ratio{resource="cpu"}': held(ratio),
        'packhorse_compliance_goal_ratio{resource="cpu"}': held(0.999),
        "packhorse_compliance_intervals": held(intervals),
    }


WELL = {
    "up": held(1),
    "packhorse_epoch": f"1x10 {held(2)}",
    "packhorse_mass_silence": held(0),
    'packhorse_machines{state="ready"}': held(9),
    'packhorse_machines{state="lost"}': held(0),
    'packhorse_capacity_alarm{band="production"}': held(0),
    'packhorse_capacity_alarm{band="batch"}': held(0),
    'packhorse_capacity_alarm{band="best-effort"}': held(1),
    'packhorse_webhook_behind{webhook="billing"}': " ".join(["40 90 20"] * (MINUTES // 3 + 1)),
    "packhorse_history_trouble": held(0),
    "packhorse_certificate_expiry_timestamp_seconds": held(45 * DAY_S),
    **commits(quick=99, slow=1),
    **compliance(0.9995),
}
# What differs from a cell that is well, on both masters or on one, and the alert that follows, with its own labels.
STORIES = [
    ({}, None, {}),
    (compliance(0.9, intervals=10), None, {}),
    ({"up": held(0)}, "PackhorseNoLeader", {}),
    ({"up@b": held(0)}, "PackhorseMasterDown", {"instance": "b"}),
    ({"packhorse_epoch": rising(1)}, "PackhorseLeaderKeepsChanging", {}),
    ({"packhorse_mass_silence": held(2)}, "PackhorseMassSilence", {}),
    ({'packhorse_machines{state="lost"}': held(2)}, "PackhorseMachinesLost", {}),
    ({'packhorse_capacity_alarm{band="production"}': held(1)}, "PackhorseProductionLacksRoom", {"band": "production"}),
    ({'packhorse_capacity_alarm{band="batch"}': held(1)}, "PackhorseBatchLacksRoom", {"band": "batch"}),
    (
        {'packhorse_machine_fault{machine="m1",reason="it is out of disk"}': held(1)},
        "PackhorseMachineFaulty",
        {"machine": "m1", "reason": "it is out of disk"},
    ),
    ({"packhorse_rule_failures_total": rising(1)}, "PackhorseRulesFailing", {}),
    (compliance(0.99), "PackhorseComplianceUnderGoal", {"resource": "cpu"}),
    (commits(quick=50, slow=50), "PackhorseSlowCommits", {}),
    ({'packhorse_webhook_behind{webhook="billing"}': held(3)}, "PackhorseWebhookBehind", {"webhook": "billing"}),
    ({"packhorse_history_trouble": held(1)}, "PackhorseHistoryTrouble", {}),
    ({"packhorse_certificate_expiry_timestamp_seconds": held(3 * DAY_S)}, "PackhorseCertificateExpiring", {}),
]


@pytest.fixture(autouse=True)
def promtool():
    need(is_installed(), "Prometheus")


def scraped(changes):
    for series, values in (WELL | {name: each for name, each in changes.items() if "@" not in name}).items():
        name, _, labels = series.rstrip("}").partition("{")
        for master in "ab":
            written = f'{name}{{job="packhorse",instance="{master}",{labels}}}'
            yield {"series": written, "values": changes.get(f"{series}@{master}", values)}


def expected(alert, labels):
    rule, values = RULES[alert], {f"labels.{name}": each for name, each in labels.items()} | {"value": "2"}
    summary = re.sub(r"\{\{ \$(\S+) \}\}", lambda match: values[match[1]], rule["annotations"]["summary"])
    return {"exp_labels": {"job": "packhorse"} | rule["labels"] | labels, "exp_annotations": {"summary": summary}}


@pytest.mark.real
def test_the_rules_are_well_formed_and_documented():
    done = subprocess.run(["promtool", "check", "rules", ALERTS], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(re.findall(r"^\| `(Packhorse\w+)`", Path("docs/guides/operations.md").read_text(), re.M)) == RULES.keys()


@pytest.mark.real
def test_each_trouble_raises_its_own_alert_once_and_no_other(tmp_path):
    assert {alert for _, alert, _ in STORIES} >= RULES.keys()
    tests = [
        {
            "name": alert or "well",
            "interval": "1m",
            "input_series": list(scraped(changes)),
            "alert_rule_test": [
                {
                    "eval_time": "370m" if alert == "PackhorseBatchLacksRoom" else "40m",
                    "alertname": name,
                    "exp_alerts": [expected(alert, labels)] if name == alert else [],
                }
                for name in RULES
            ],
        }
        for changes, alert, labels in STORIES
    ]
    plan = {"rule_files": [str(ALERTS)], "evaluation_interval": "5m", "tests": tests}
    (tmp_path / "tests.yml").write_text(json.dumps(plan))
    done = subprocess.run(["promtool", "test", "rules", tmp_path / "tests.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
