"""Parses label selectors, and builds the PromQL queries that get each pod's use from cAdvisor's metrics."""

import json
import re
from collections.abc import Sequence

_START = r"""\s*([A-Za-z_][A-Za-z0-9_]*)\s*(=~|!~|!=|==?+(?!~))\s*"""
_QUOTED = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
# A value without quotes runs to the comma before the next matcher, so a pattern may hold commas.
_MATCHER = re.compile(rf"""{_START}(?:({_QUOTED})|(?!["'\s])(.*?))\s*(?:,?\s*\Z|,(?=\s*\w+\s*[=!]))""")
# cAdvisor also has a series for the pod as a whole, and one for its pause container.
_REAL_CONTAINERS = 'container!=""', 'container!="POD"'


def parse_selector(text: str) -> list[str]:
    """Return the PromQL matchers for `namespace=shop,pod=~web-.*` or `{namespace="shop"}`."""
    rest, matchers = text.strip(), list[str]()
    rest = rest[1:-1] if rest.startswith("{") and rest.endswith("}") else rest
    while rest or not matchers:
        if not (match := _MATCHER.match(rest)):
            raise ValueError(f"{text[:70]!r} is not a selector; write one such as namespace=shop,pod=~web-.*")
        label, operator, quoted, plain = match.groups()
        matchers.append(label + operator.replace("==", "=") + (quoted or json.dumps(plain, ensure_ascii=False)))
        rest = rest[match.end() :]
    return matchers


def cpu_query(matchers: Sequence[str], step_s: int) -> str:
    return _by_pod("rate", "container_cpu_usage_seconds_total", matchers, step_s, ", cpu")


def memory_query(matchers: Sequence[str], step_s: int) -> str:
    return _by_pod("max_over_time", "container_memory_working_set_bytes", matchers, step_s)


def _by_pod(function: str, metric: str, matchers: Sequence[str], step_s: int, apart: str = "") -> str:
    """Return a query that sums a metric over each pod's containers.

    A container that has restarted, or is scraped twice, has several series for a while, so only the highest counts.
    """
    series = f"{function}({metric}{{{','.join((*matchers, *_REAL_CONTAINERS))}}}[{step_s}s])"
    return f"sum by (namespace, pod) (max by (namespace, pod, container{apart}) ({series}))"
