"""Converts a service definition's task count, placement and deployment settings."""

from packhorse.formats.foreign.ecs.query import attribute_of, constraints_for
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.model.job import MAX_REPLICAS
from packhorse.model.quantities import format_duration

_OBSERVED = ("status", "runningCount", "pendingCount", "deployments", "events", "createdAt", "createdBy", "serviceArn")


def read_service(builder: JobBuilder, service: Entry) -> None:
    """Add the service's settings to a job that already has its task definition."""
    service.skip(*_OBSERVED)
    read_constraints(builder, service["placementConstraints"])
    if service["schedulingStrategy"].choice(("REPLICA", "DAEMON"), "REPLICA") == "DAEMON":
        builder.set("kind", "system")
    else:
        builder.set_replicas(service["desiredCount"].number(1, most=MAX_REPLICAS))
        _read_strategies(builder, service["placementStrategy"])
        _read_deployment(builder, service["deploymentConfiguration"])
    if builder.get("liveness") and (grace := service["healthCheckGracePeriodSeconds"]).number():
        builder.set("liveness.startup", format_duration(grace.number()))
    providers = service["capacityProviderStrategy"]
    if {str(each["capacityProvider"].peek()) for each in providers} == {"FARGATE_SPOT"}:
        providers.skip()
        builder.set("purchase", "spot", providers)
    for each in service["serviceConnectConfiguration"]["services"]:
        _read_names(builder, each)


def read_constraints(builder: JobBuilder, constraints: Entry) -> None:
    for source in constraints:
        if source["type"].choice(("distinctInstance", "memberOf")) == "distinctInstance":
            builder.set("max_per_machine", 1)
        else:
            source["expression"].required()
            for constraint in source["expression"].parsed(constraints_for, list[str]()):
                builder.add("constraints", constraint, source["expression"])


def _read_strategies(builder: JobBuilder, strategies: Entry) -> None:
    """Convert placement strategies to an ordered policy.

    As in ECS, each only breaks the ties of the one before, and nothing else spreads the tasks.
    """
    for strategy in strategies:
        match strategy["type"].choice(("spread", "binpack", "random")):
            case "spread":
                strategy["field"].required()
                builder.add("policy", {"spread": strategy["field"].parsed(attribute_of, "")}, strategy)
            case "binpack":
                builder.add("policy", {"binpack": strategy["field"].required().lower()}, strategy)
            case _:
                builder.add("policy", {"random": True}, strategy)
    if strategies:
        builder.set("spread", dict.fromkeys(("host", "zone", "rack", "power"), "off"))


def _read_deployment(builder: JobBuilder, deployment: Entry) -> None:
    replicas = builder.replicas
    if deployment["maximumPercent"] or deployment["minimumHealthyPercent"]:
        most = replicas * deployment["maximumPercent"].number(200, 100, 10_000) // 100
        least = -(-replicas * deployment["minimumHealthyPercent"].number(100, most=100) // 100)
        builder.set_allowance(min(most - replicas, MAX_REPLICAS), replicas - least)
    if breaker := deployment["deploymentCircuitBreaker"]:
        builder.set("update.auto_revert", all([breaker["enable"].flag(), breaker["rollback"].flag()]))


def _read_names(builder: JobBuilder, connect: Entry) -> None:
    name = connect["portName"].required()
    port = next((each for each in builder.ports.all if each.name == name), None)
    usual = connect["discoveryName"].text(name)
    for alias in connect["clientAliases"]:
        builder.add_alias(alias["dnsName"].text(usual), alias)
        if port:
            port.service = alias["port"].number(most=65_535)
