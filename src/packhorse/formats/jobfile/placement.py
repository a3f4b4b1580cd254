"""Defines the job fields that say where tasks may go, and the defaults for spreading them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from packhorse.formats.schema import json_schema, scalars
from packhorse.formats.schema.scalars import BOOLEAN, WORD, whole_number
from packhorse.formats.schema.shapes import Field, Findings, ListOf, MapOf, Record, Scalar, TextOr
from packhorse.formats.schema.tree import Node, from_data
from packhorse.model.constraint import Constraint
from packhorse.model.job import MAX_REPLICAS, Kind, Resources
from packhorse.model.names import LABEL_NAME
from packhorse.model.rules import HOST, Affinity, Mode, Preference, Spread, Strategy, Together
from packhorse.model.taint import parse_taint_name

_MOST_RULES = 32
_BINPACKED = ("cpu", "memory", "disk", "network", "gpu")


def _attribute(text: str) -> str:
    return HOST if text.strip() == "host" else LABEL_NAME.check(text.strip())


def _mode(text: str) -> Mode:
    """Parse a mode. `false` means `off`, because a client's YAML 1.1 library may already have converted it."""
    return Mode.OFF if text.lower() in ("false", "no") else Mode(scalars.one_of(list(map(str, Mode))).parse(text))


def _together(text: str) -> Together:
    if text.strip().lower() in (*Mode, "false"):
        return Together(mode=_mode(text))
    return Together(_attribute(text), Mode.PREFER)


def _review_strategy(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    if len(given) != 1 or values.get("random") is False:
        yield "", "a step is one of {spread: ATTRIBUTE}, {binpack: RESOURCE} and {random: true}"


def _review_affinity(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    if values.get("labels") == {}:
        yield "labels", "name at least one label of the other jobs"


_ATTRIBUTE = Scalar(_attribute, str, "an attribute, such as zone", {"type": "string"})
_MODE = Scalar(_mode, str, "require, prefer or off", json_schema.words(Mode, also=("false", "no")))
_LABELS = MapOf(scalars.name(LABEL_NAME), WORD, 64, "{app: cache}")
_CONSTRAINT = Scalar(Constraint.parse, str, 'text such as "zone in (a, b)"', {"type": "string"})
_ANY_OF = Record(
    lambda any_of: Constraint(tuple(test for each in any_of for test in each.any_of)),
    {
        "any": Field(
            ListOf(_CONSTRAINT, _MOST_RULES),
            "A list of rules, of which at least one must hold.",
            "any_of",
            required=True,
        )
    },
    review=lambda values, given: [("any", "this is empty")] if values.get("any_of") == () else [],
)
_RULE = TextOr(_CONSTRAINT, _ANY_OF, lambda value: True)
CONSTRAINTS = ListOf(_RULE, _MOST_RULES, or_one=True)
_PREFERENCE = TextOr(
    Scalar(lambda text: Preference(Constraint.parse(text)), str, "a constraint", {"type": "string"}),
    Record(
        Preference,
        {
            "rule": Field(_RULE, "The rule, written like a constraint.", required=True),
            "weight": Field(
                whole_number(-100, 100),
                "A number from -100 to 100. The machines with the highest sum win. "
                "Use a negative weight to avoid the machines that match.",
            ),
        },
    ),
)
_AFFINITY = Record(
    Affinity,
    {
        "labels": Field(_LABELS, "Selects the jobs in this namespace that have all of these labels.", required=True),
        "within": Field(_ATTRIBUTE, "The domain that counts as near: `machine`, `rack`, `zone` or any label."),
        "weight": Field(
            whole_number(1, 100),
            "A number from 1 to 100 makes the rule a preference. Without a weight, the rule must hold.",
        ),
    },
    review=_review_affinity,
)
_SPREAD = Record(
    dict,
    {
        "host": Field(
            _MODE,
            "With `require`, tasks share a machine only if there are too few machines.",
            default="`require` for a service, otherwise `off`",
        ),
        "zone": Field(
            _MODE,
            "With `require`, tasks use at least two zones whenever two are eligible.",
            default="`require` for a service without `together`, otherwise `off`",
        ),
        "rack": Field(
            _MODE,
            "With `require`, tasks use at least two racks whenever two are eligible.",
            default="`prefer` for a service without `together`, otherwise `off`",
        ),
        "power": Field(
            _MODE,
            "With `require`, tasks use at least two values of the machines' `power` label whenever two are eligible.",
            default="`prefer` for a service without `together`, otherwise `off`",
        ),
        "max_skew": Field(
            MapOf(_ATTRIBUTE, whole_number(1, MAX_REPLICAS), 8, "{zone: 1}"),
            "Maps attributes to the most by which one domain's number of tasks may exceed another's, such as `{zone: "
            "1}`.",
        ),
    },
    hints={"machine": "unknown field; did you mean `host`?"},
)
_TOGETHER = TextOr(
    Scalar(_together, str, "an attribute, require or off", json_schema.TEXT),
    Record(
        lambda within="rack", mode=Mode.PREFER: Together(within, mode),
        {
            "within": Field(_ATTRIBUTE, "The attribute whose domain holds the tasks.", default="`rack`"),
            "mode": Field(
                _MODE,
                "`prefer` uses as few domains as possible. `require` places all tasks in one domain, or none.",
                default="`prefer`",
            ),
        },
    ),
)
_RESOURCE = replace(scalars.one_of(_BINPACKED), json_schema=json_schema.words(_BINPACKED))
_STRATEGY = Record(
    Strategy,
    {
        "spread": Field(
            _ATTRIBUTE, "This step prefers the domain of this attribute that has the fewest of the job's tasks."
        ),
        "binpack": Field(
            _RESOURCE, "This step prefers the machine with the least free `cpu`, `memory`, `disk`, `network` or `gpu`."
        ),
        "random": Field(BOOLEAN, "With `true`, this step picks a machine at random."),
    },
    review=_review_strategy,
)


def policy_shape(policies: Collection[str]) -> TextOr:
    return TextOr(scalars.one_of(policies), ListOf(_STRATEGY, 5, or_one=True))


def placement_fields(policies: Collection[str]) -> dict[str, Field]:
    toleration = Scalar(lambda text: text if text == "*" else parse_taint_name(text), str, "KEY or KEY=VALUE")
    return {
        "labels": Field(_LABELS, "Labels by which affinity rules select this job."),
        "constraints": Field(CONSTRAINTS, "Rules that a machine must meet, such as `zone in (a, b)`."),
        "preferences": Field(
            ListOf(_PREFERENCE, _MOST_RULES, or_one=True),
            "Rules that rank machines but exclude none. A string stands for `rule` alone.",
        ),
        "tolerations": Field(
            ListOf(toleration, _MOST_RULES, or_one=True),
            "The taints that do not apply to the job, each as `KEY`, `KEY=VALUE` or `*`.",
        ),
        "affinity": Field(ListOf(_AFFINITY, 8, or_one=True), "Rules that keep the tasks near other jobs."),
        "anti_affinity": Field(ListOf(_AFFINITY, 8, or_one=True), "Rules that keep the tasks away from other jobs."),
        "max_per_machine": Field(
            whole_number(1, MAX_REPLICAS), "The most tasks of one version that may run on one machine."
        ),
        "spread": Field(_SPREAD, "How the tasks are kept apart. Each level is `require`, `prefer` or `off`."),
        "together": Field(
            _TOGETHER,
            "Keeps the tasks in one domain. A string stands for `within` or `mode` alone.",
            default="`rack` for a job with GPUs, otherwise `off`",
        ),
        "policy": Field(
            policy_shape(policies),
            "The name of a placement policy, or a list of up to 5 ordered steps.",
            default="the cell's policy",
        ),
    }


def fill_placement(values: dict[str, Any], resources: Resources) -> None:
    """Fill in the defaults of `spread` and `together`.

    Services are spread. A job with GPUs stays in one rack instead, unless it asks to be spread over racks or zones.
    """
    kind, spread = values.get("kind", Kind.SERVICE), values.get("spread", {})
    asks_to_spread = spread.get("max_skew") or any(spread.get(key, "off") != "off" for key in ("zone", "rack", "power"))
    if resources.gpu_devices and kind is not Kind.SYSTEM and not asks_to_spread:
        values.setdefault("together", Together(mode=Mode.PREFER))
    together = values.get("together", Together())
    usual: dict[str, Mode] = {}
    if kind is Kind.SERVICE:
        if together.mode is Mode.OFF:
            usual = {"zone": Mode.REQUIRE, "rack": Mode.PREFER, "power": Mode.PREFER}
        if together.mode is Mode.OFF or together.within != HOST:
            usual["host"] = Mode.REQUIRE
    values["spread"] = Spread(**usual | spread)
    values["policy"] = values.get("policy") or None


def review_placement(values: dict[str, Any], kind: Kind | None) -> Findings:
    spread, together = values.get("spread", {}), values.get("together", Together())
    if any(rule.selects(values.get("labels", {})) for rule in values.get("affinity", ())):
        yield "affinity", "this selects the job itself; to keep its own tasks close, use `together`"
    if kind is Kind.SYSTEM:
        spreads = any(value and value != "off" for value in spread.values())
        for name, used in (("spread", spreads), ("together", together.mode is not Mode.OFF)):
            if used:
                yield name, "a system job runs once on each eligible machine; remove this"
    if together.mode is Mode.REQUIRE:
        inside = {"zone": ["zone"], "rack": ["zone", "rack"], HOST: ["zone", "rack", "power", "host"]}
        for key in inside.get(together.within, [together.within]):
            if spread.get(key) is Mode.REQUIRE or key in spread.get("max_skew", {}):
                yield "spread", f"it cannot spread by {key} and be in one {together.within}; drop one of them"


def parse_policy(text: str, policies: Collection[str]) -> Any:
    """Parse a policy's name, or steps such as `spread:zone,binpack:memory`."""
    steps = [{verb.strip(): what or "true"} for verb, _, what in (step.partition(":") for step in text.split(","))]
    return policy_shape(policies).read(from_data(steps if ":" in text else text))
