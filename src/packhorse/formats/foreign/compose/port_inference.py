"""Infers the ports on which services call each other.

Compose lets every port through, so files often declare none. Packhorse must know each port, so this module looks for
them in variables, arguments, files and the names of images.
"""

import re
from collections.abc import Iterator, Sequence

from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.ports import MOST_PORTS

# The usual ports, by the name of an image or the scheme of a URL.
_USUAL_PORTS = {
    name: ports
    for names, ports in {
        "http ws nginx httpd caddy wordpress whoami": (80,),
        "https wss": (443,),
        "postgres postgresql postgis timescaledb pgvector": (5432,),
        "mysql mariadb percona": (3306,),
        "redis valkey keydb redis-stack-server": (6379,),
        "mongo mongodb": (27017,),
        "amqp rabbitmq": (5672,),
        "mqtt eclipse-mosquitto": (1883,),
        "elasticsearch opensearch": (9200,),
        "memcached": (11211,),
        "cassandra": (9042,),
        "clickhouse-server": (8123, 9000),
        "etcd": (2379,),
        "grafana": (3000,),
        "influxdb": (8086,),
        "kafka cp-kafka": (9092,),
        "minio php": (9000,),
        "nats": (4222,),
        "prometheus": (9090,),
        "zookeeper cp-zookeeper": (2181,),
    }.items()
    for name in names.split()
}
_OFTEN_RECONFIGURED = ("nginx", "httpd", "caddy", "php")  # images that are often configured to use another port
_HOST = r"[a-z0-9][\w-]{0,62}"
_CALL = re.compile(
    rf"(?:\b(?P<scheme>[a-z]{{2,12}})(?:\+\w{{1,20}})?://(?:[^\s/@]{{0,200}}@)?|(?<![\w.-]))(?P<host>{_HOST})"
    r"(?:(?::|[ ]{1,3}(?:(?:-p|--port|port)[ =]?)?|;port=)(?P<port>[0-9]{2,5})(?![\w.]))?(?![\w.-])",
    re.IGNORECASE,
)


def open_called_ports(builders: Sequence[JobBuilder]) -> None:
    by_name = {name: each for each in builders for name in (*each.get("aliases", ()), each.name)}
    for caller in builders:
        for host, port in _calls(caller):
            if called := (caller if host == "localhost" else by_name.get(host)):
                _open(called, port, f"{caller.name} names it")
    for builder in builders:
        image = re.sub(r"[:@].*", "", builder.main.image.rpartition("/")[2])
        if not builder.ports.all or (len(builders) > 1 and image not in _OFTEN_RECONFIGURED):
            for port in _USUAL_PORTS.get(image, ()):
                _open(builder, port, f"that is usual for {image}")
        if not builder.ports.all and len(builders) > 1 and builder.kind != "batch":
            builder.source.assume("no other service calls it; if one does, list the port under `expose`")


def _open(builder: JobBuilder, port: int, why: str) -> None:
    is_known = any(each.inner == port for each in builder.ports.all)
    if 0 < port < 65_536 and not is_known and len(builder.ports.all) < MOST_PORTS and not builder.has_host_network:
        builder.ports.listening_on(port)
        builder.source.assume(f"it listens on {port}, since {why}")


def _calls(builder: JobBuilder) -> Iterator[tuple[str, int]]:
    """Yield each host and port that the service seems to call.

    `localhost` counts only in a health check, where it must be the service itself.
    """
    main, check = builder.main, builder.get("health.command", "")
    for name, value in main.env.items():  # DB_HOST=db beside DB_PORT=5432
        stem = re.sub(r"(HOSTNAME|HOST|SERVER|ADDRESS|ADDR)$", "PORT", name)
        if re.fullmatch("[0-9]{1,5}", port := main.env.get(stem, "")) and value != "localhost":
            yield value.lower(), int(port)
    for text in (*main.env.values(), " ".join(main.entrypoint + main.args), *builder.data.files.values()):
        yield from (each for each in _mentions(text) if each[0] != "localhost")
    yield from _mentions((check if isinstance(check, str) else " ".join(check)).replace("127.0.0.1", "localhost"))


def _mentions(text: str) -> Iterator[tuple[str, int]]:
    for found in _CALL.finditer(text):
        for port in [int(found["port"])] if found["port"] else _USUAL_PORTS.get((found["scheme"] or "").lower(), ()):
            yield found["host"].lower(), port
