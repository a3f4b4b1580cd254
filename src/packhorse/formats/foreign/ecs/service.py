"""A service definition: how many tasks, where they go, and how they are replaced."""

from packhorse.formats.foreign.ecs.query import attribute_of, constraints_for
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.model.job import MAX_REPLICAS
from packhorse.model.quantities import format_duration

_OBSERVED = ("status", "runningCount", "pendingCount", "deployments", "events", "createdAt", "createdBy", "serviceArn")


def read_service(draft: JobBuilder, service: Entry) -> None:
    """Once the draft has its task."""
    service.skip(*_OBSERVED)
    read_constraints(draft, service["placementConstraints"])
    if service["schedulingStrategy"].choice(("REPLICA", "DAEMON"), "REPLICA") == "DAEMON":
        draft.set("kind", "system")
    else:
        draft.set_replicas(service["desiredCount"].number(1, most=MAX_REPLICAS))
        _read_strategies(draft, service["placementStrategy"])
        _read_deployment(draft, service["deploymentConfiguration"])
    if draft.get("liveness") and (grace := service["healthCheckGracePeriodSeconds"]).number():
        draft.set("liveness.startup", format_duration(grace.number()))
    providers = service["capacityProviderStrategy"]
    if {str(each["capacityProvider"].peek()) for each in providers} == {"FARGATE_SPOT"}:
        providers.skip()
        draft.set("purchase", "spot", providers)
    for each in service["serviceConnectConfiguration"]["services"]:
        _read_names(draft, each)


def read_constraints(draft: JobBuilder, constraints: Entry) -> None:
    for each in constraints:
        if each["type"].choice(("distinctInstance", "memberOf")) == "distinctInstance":
            draft.set("max_per_machine", 1)
        else:
            each["expression"].required()
            for constraint in each["expression"].parsed(constraints_for, list[str]()):
                draft.add("constraints", constraint, each["expression"])


def _read_strategies(draft: JobBuilder, strategies: Entry) -> None:
    """Each only breaks the ties of the one before, and nothing else spreads the tasks."""
    for each in strategies:
        match each["type"].choice(("spread", "binpack", "random")):
            case "spread":
                each["field"].required()
                draft.add("policy", {"spread": each["field"].parsed(attribute_of, "")}, each)
            case "binpack":
                draft.add("policy", {"binpack": each["field"].required().lower()}, each)
            case _:
                draft.add("policy", {"random": True}, each)
    if strategies:
        draft.set("spread", dict.fromkeys(("host", "zone", "rack", "power"), "off"))


def _read_deployment(draft: JobBuilder, deployment: Entry) -> None:
    replicas = draft.replicas
    if deployment["maximumPercent"] or deployment["minimumHealthyPercent"]:
        most = replicas * deployment["maximumPercent"].number(200, 100, 10_000) // 100
        least = -(-replicas * deployment["minimumHealthyPercent"].number(100, most=100) // 100)
        draft.set_allowance(min(most - replicas, MAX_REPLICAS), replicas - least)
    if breaker := deployment["deploymentCircuitBreaker"]:
        draft.set("update.auto_revert", all([breaker["enable"].flag(), breaker["rollback"].flag()]))


def _read_names(draft: JobBuilder, connect: Entry) -> None:
    name = connect["portName"].required()
    port = next((each for each in draft.ports.all if each.name == name), None)
    usual = connect["discoveryName"].text(name)
    for each in connect["clientAliases"]:
        draft.add_alias(each["dnsName"].text(usual), each)
        if port:
            port.service = each["port"].number(most=65_535)
