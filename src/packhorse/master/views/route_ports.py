"""Finds the port on which a task serves a route, which can differ between the versions of a job."""

from packhorse.cell.job_state import JobState
from packhorse.model.route import Route


def route_port(job: JobState, route: Route, version: int) -> str | None:
    """Return the name of the port on which a task of this version serves one of the job's routes, if it does.

    An update may rename the port. The old tasks then go on serving the route on the port that it had before.
    """
    ports = job.specs[version].ports
    if route.port in ports:
        return route.port
    before = job.specs[max(each for each, spec in job.specs.items() if spec.ports == ports)]
    return next((each.port for each in before.routes if each.address == route.address), None)


def routed_ports(job: JobState, version: int) -> set[str]:
    """Return the names of the ports on which a task of this version serves any route."""
    return {port for route in job.spec.routes if (port := route_port(job, route, version))}
