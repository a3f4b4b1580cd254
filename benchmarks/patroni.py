"""A synchronous pair of PostgreSQL servers under Patroni, on loopback, set up by the file in `deploy`."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil
import psycopg
from ruamel.yaml import YAML

from benchmarks import rig
from tests.rigs.postgres import programs, unprivileged
from tests.rigs.real import free_port

_SETTINGS = Path(__file__).parents[1] / "deploy" / "patroni.yml"
_PASSWORD = "CHANGE-ME"


class Pair:
    def __init__(self) -> None:
        self.members: dict[
            int, tuple[psutil.Process, int]
        ] = {}  # by the port of its API: Patroni, and its server's port

    @property
    def url(self) -> str:
        return self.url_as("packhorse")

    def url_as(self, name: str) -> str:
        hosts = ",".join(f"127.0.0.1:{port}" for _, port in self.members.values())
        return f"postgresql://{name}:{_PASSWORD}@{hosts}/{name}"

    def member(self, role: str) -> psutil.Process | None:
        for api, (process, _) in self.members.items():
            with contextlib.suppress(httpx.HTTPError):
                if httpx.get(f"http://127.0.0.1:{api}/{role}", trust_env=False).is_success:
                    return process
        return None

    def kill_primary(self) -> None:
        """Kill the primary together with its Patroni, as if its host had lost power."""
        api = next(api for api, (process, _) in self.members.items() if process is self.member("primary"))
        self.kill(api)

    def kill(self, api: int) -> None:
        patroni, _ = self.members[api]
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            server = psutil.Process(
                int(Path(patroni.cmdline()[-1]).with_suffix("").joinpath("postmaster.pid").read_text().split()[0])
            )
            for process in (patroni, server, *server.children()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def _settings(data: Path, etcd: str, api: int, port: int) -> dict[str, Any]:
    settings: dict[str, Any] = YAML(typ="safe").load(_SETTINGS)
    settings |= {"name": data.name, "etcd3": {"hosts": etcd}}
    settings["restapi"] = dict.fromkeys(("listen", "connect_address"), f"127.0.0.1:{api}")
    settings["postgresql"] |= dict.fromkeys(("listen", "connect_address"), f"127.0.0.1:{port}")
    settings["postgresql"] |= {"data_dir": str(data), "bin_dir": str(programs()), "pgpass": f"{data}.pgpass"}
    settings["postgresql"] |= {"parameters": {"unix_socket_directories": ""}}
    return settings


@contextlib.contextmanager
def patroni_pair(home: Path, patroni: Path, etcd: Path) -> Iterator[Pair]:
    home.mkdir()
    os.chown(home, unprivileged().get("user", -1), -1)
    pair, clients, peers = Pair(), f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    command: list[str | Path] = [etcd, f"--data-dir={home}/etcd", f"--initial-cluster=default={peers}"]
    command += [f"--{each}-client-urls=http://{clients}" for each in ("listen", "advertise")]
    command += [f"--{each}-peer-urls={peers}" for each in ("listen", "initial-advertise")]
    with contextlib.ExitStack() as stack:
        stack.enter_context(rig.daemon(command, home / "etcd.log", lambda: True))
        for name in ("one", "two"):
            api, port, path = free_port(), free_port(), home / f"{name}.json"
            path.write_text(json.dumps(_settings(home / name, clients, api, port)))
            log = stack.enter_context((home / f"{name}.log").open("wb"))
            child = subprocess.Popen(
                [patroni, path], stdout=log, stderr=log, env={"PATH": os.defpath}, **unprivileged()
            )
            pair.members[api] = psutil.Process(child.pid), port
            stack.callback(child.kill)
            stack.callback(pair.kill, api)
        rig.wait_for(lambda: pair.member("synchronous"), "a synchronous replica", pause_s=0.5)
        with psycopg.connect(pair.url_as("postgres"), target_session_attrs="read-write", autocommit=True) as connection:
            connection.execute(f"CREATE USER packhorse PASSWORD '{_PASSWORD}'")
            connection.execute("CREATE DATABASE packhorse OWNER packhorse")
        yield pair
