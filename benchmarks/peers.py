"""Packhorse, Nomad and Slurm behind one interface, each as one server and one agent, set up for speed."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable
from urllib.parse import urlsplit

import psutil

from benchmarks import rig

# Every agent claims this much, so that no task waits for room.
_CORES, _MEMORY_MIB, _MHZ_PER_CORE = 256, 65_536, 1000
_TASK_MIB = 32

_ISOLATED = "PACKHORSE_BENCHMARK_ISOLATED"
# A peer sees no cgroups: it is spared their cost, and cannot make any outside the benchmark's own.
_WITHOUT_CGROUPS = ["unshare", "--mount", "sh", "-c", 'umount --lazy /sys/fs/cgroup && exec "$@"', "sh"]


class System(Protocol):
    version: str
    server: psutil.Process

    def submit(self, name: str, command: Sequence[str], count: int) -> None:
        """Submit one batch job of `count` independent tasks."""

    def stop(self, name: str) -> None: ...

    def ended(self, name: str) -> bool: ...

    def supervisors(self) -> list[psutil.Process]:
        """Return the agent's process and the processes that it runs to supervise tasks, but not the tasks."""


@runtime_checkable
class HasApi(Protocol):
    def running(self, name: str) -> bool: ...


def isolate(module: str) -> None:
    """Run this program again with no network but loopback, as the first process of a namespace that ends with it."""
    if _ISOLATED not in os.environ:
        if os.geteuid() != 0:
            raise rig.RigError("peers run in namespaces of their own, which needs root")
        unshare = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
        # With no address but 127.0.0.1, the C library takes IPv4 to be absent, and Slurm can resolve nothing.
        script = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
        start = ["sh", "-c", script, "sh", sys.executable, "-m", module, *sys.argv[1:]]
        os.execvpe(unshare[0], [*unshare, *start], os.environ | {_ISOLATED: "1"})


def _require_isolation() -> None:
    if _ISOLATED not in os.environ or [name for name, each in psutil.net_if_stats().items() if each.isup] != ["lo"]:
        raise rig.RigError("a peer may only start where loopback is the whole network; call isolate() first")


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise rig.RigError(f"{command[0]} exited with {done.returncode}: {done.stderr.strip()}")
    return done.stdout.strip()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class _Api:
    """A JSON client on one kept-alive connection, so that the client costs every system the same."""

    def __init__(self, connection: http.client.HTTPConnection, headers: dict[str, str]) -> None:
        self._connection, self._headers = connection, headers | {"Content-Type": "application/json"}

    def call(self, method: str, path: str, body: object = None) -> Any:
        content = None if body is None else json.dumps(body).encode()
        try:
            self._connection.request(method, path, content, self._headers)
            reply = self._connection.getresponse()
        except (ConnectionError, ssl.SSLEOFError):  # the server closes a connection that has long been idle
            self._connection.close()
            self._connection.request(method, path, content, self._headers)
            reply = self._connection.getresponse()
        text = reply.read()
        if reply.status >= 300:
            raise rig.RigError(f"{method} {path} answered {reply.status}: {text.decode()}")
        return json.loads(text)


@dataclass
class Packhorse:
    version: str
    server: psutil.Process
    agent: psutil.Process
    api: _Api

    def submit(self, name: str, command: Sequence[str], count: int) -> None:
        job = {"name": name, "kind": "batch", "replicas": count, "command": command}
        self.api.call("POST", "/v1/jobs", {"jobs": [job | {"resources": {"cpu": 0.1, "memory": f"{_TASK_MIB}Mi"}}]})

    def running(self, name: str) -> bool:
        return any(task["state"] == "running" for task in self.api.call("GET", f"/v1/jobs/default/{name}")["tasks"])

    def stop(self, name: str) -> None:
        self.api.call("POST", f"/v1/jobs/default/{name}/stop")

    def ended(self, name: str) -> bool:
        return bool(self.api.call("GET", f"/v1/jobs/default/{name}/summary")["state"] == "stopped")

    def supervisors(self) -> list[psutil.Process]:
        return [self.agent, *self.agent.children()]


@contextlib.contextmanager
def packhorse(home: Path) -> Iterator[System]:
    """Run Packhorse with its defaults: TLS, tokens, task logs, and cgroups where it may create them."""
    with rig.master(home) as master, rig.agent(master, f"--cpu={_CORES}", f"--memory={_MEMORY_MIB}Mi") as agent:
        settings = master.settings
        context = ssl.create_default_context(cafile=settings.ca_file)
        connection = http.client.HTTPSConnection(urlsplit(settings.url).netloc, timeout=60, context=context)
        limits = "with" if master.client.machines()[0].limits_enforced else "without"
        with contextlib.closing(connection):
            api = _Api(connection, {"Authorization": f"Bearer {settings.token}"})
            yield Packhorse(f"{master.client.cell().version}, {limits} cgroups", master.process, agent, api)


@dataclass
class Nomad:
    version: str
    server: psutil.Process
    agent: psutil.Process
    api: _Api

    def submit(self, name: str, command: Sequence[str], count: int) -> None:
        task = {
            "Name": "task",
            "Driver": "raw_exec",
            "Config": {"command": command[0], "args": command[1:]},
            "Resources": {"CPU": _MHZ_PER_CORE // 10, "MemoryMB": _TASK_MIB},
            "LogConfig": {"Disabled": True, "MaxFiles": 1, "MaxFileSizeMB": 1},
        }
        group = {"Name": "group", "Count": count, "Tasks": [task], "EphemeralDisk": {"SizeMB": 10}}
        self.api.call("POST", "/v1/jobs", {"Job": {"ID": name, "Type": "batch", "TaskGroups": [group]}})

    def _states(self, name: str) -> set[str]:
        return {each["ClientStatus"] for each in self.api.call("GET", f"/v1/job/{name}/allocations")}

    def running(self, name: str) -> bool:
        return "running" in self._states(name)

    def stop(self, name: str) -> None:
        self.api.call("DELETE", f"/v1/job/{name}")

    def ended(self, name: str) -> bool:
        return not self._states(name) & {"pending", "running"}

    def supervisors(self) -> list[psutil.Process]:
        return [self.agent, *self.agent.children()]


_NOMAD_HTTP, _NOMAD_RPC, _NOMAD_AGENT_HTTP = 4646, 4647, 5646
_NOMAD_SERVER = "server {\n enabled = true\n bootstrap_expect = 1\n}"
_NOMAD_AGENT = f"""
client {{
  enabled           = true
  servers           = ["127.0.0.1:{_NOMAD_RPC}"]
  network_interface = "lo"
  cpu_total_compute = {_CORES * _MHZ_PER_CORE}
  memory_total_mb   = {_MEMORY_MIB}
  gc_max_allocs     = 10000
  gc_disk_usage_threshold = 100
  options {{
    "driver.allowlist"     = "raw_exec"
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
  }}
}}
plugin "raw_exec" {{
  config {{ enabled = true }}
}}
"""


def _nomad_command(program: Path, directory: Path, http_port: int, role: str) -> list[str | Path]:
    settings = directory.with_suffix(".hcl")
    settings.write_text(f"""
name                 = "{directory.name}"
data_dir             = "{directory}"
bind_addr            = "127.0.0.1"
log_level            = "WARN"
disable_update_check = true
ports {{ http = {http_port} }}
advertise {{
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}}
consul {{
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}}
{role}
""")
    return [*_WITHOUT_CGROUPS, program, "agent", "-config", settings]


@contextlib.contextmanager
def nomad(home: Path, program: Path) -> Iterator[System]:
    """Run Nomad in its fastest setup: `raw_exec`, with no task logs, cgroups, TLS or tokens."""
    _require_isolation()
    connection = http.client.HTTPConnection("127.0.0.1", _NOMAD_HTTP, timeout=60)
    api = _Api(connection, {})

    def led() -> bool:
        return _listening(_NOMAD_HTTP) and bool(api.call("GET", "/v1/status/leader?stale"))

    def joined() -> bool:
        return any(each["Status"] == "ready" for each in api.call("GET", "/v1/nodes"))

    serve = _nomad_command(program, home / "server", _NOMAD_HTTP, _NOMAD_SERVER)
    join = _nomad_command(program, home / "agent", _NOMAD_AGENT_HTTP, _NOMAD_AGENT)
    with (
        rig.daemon(serve, home / "nomad-server.log", led) as server,
        rig.daemon(join, home / "nomad-agent.log", joined) as agent,
        contextlib.closing(connection),
    ):
        yield Nomad(api.call("GET", "/v1/nodes")[0]["Version"], server, agent, api)


@dataclass
class Slurm:
    version: str
    server: psutil.Process
    agent: psutil.Process

    def submit(self, name: str, command: Sequence[str], count: int) -> None:
        array = [f"--array=1-{count}"] if count > 1 else []
        _output("sbatch", f"--job-name={name}", "--output=/dev/null", *array, *command)

    def stop(self, name: str) -> None:
        _output("scancel", f"--name={name}")

    def ended(self, name: str) -> bool:
        if _output("squeue", "--noheader", f"--name={name}"):
            return False
        # Left as zombies, their CPU time would be rounded away one by one, and pass for other work.
        return not psutil.wait_procs(self._steps(), timeout=0)[1]

    def supervisors(self) -> list[psutil.Process]:
        return [self.agent, *self._steps()]

    def _steps(self) -> list[psutil.Process]:
        """Find the slurmstepd processes. Each detaches, and so becomes a child of this one, the namespace's first."""
        return [each for each in psutil.Process().children() if each.name() == "slurmstepd"]


_SLURM_PORT = 6817
_SLURM_SETTINGS = """
ClusterName=bench
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={home}/munge.sock
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmctldDebug=error
SlurmdDebug=error
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,default_queue_depth=1000
SlurmdParameters=config_overrides
NodeName=agent NodeHostname={host} NodeAddr=127.0.0.1 CPUs={cores} RealMemory={memory_mib}
PartitionName=all Nodes=agent Default=YES State=UP
"""


@contextlib.contextmanager
def slurm(home: Path) -> Iterator[System]:
    """Run Slurm with no scheduling delays, accounting, task logs or cgroups. A job of many tasks is a job array."""
    _require_isolation()
    if missing := [each for each in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(each)]:
        raise rig.RigError(f"{missing[0]} is not on PATH; install slurmctld, slurmd, slurm-client and munge")
    settings, key, host = home / "slurm.conf", home / "munge.key", socket.gethostname().partition(".")[0]
    settings.write_text(
        _SLURM_SETTINGS.format(home=home, host=host, port=_SLURM_PORT, cores=_CORES, memory_mib=_MEMORY_MIB)
    )
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # the one that starts without any mounted
    (home / "spool").mkdir()
    os.environ["SLURM_CONF"] = str(settings)
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    munge = ["munged", "--foreground", f"--key-file={key}", f"--socket={home}/munge.sock", "--num-threads=10"]
    munge += [f"--pid-file={home}/munge.pid", f"--seed-file={home}/munge.seed"]

    def joined() -> bool:
        return _output("sinfo", "--noheader", "--format=%T") == "idle"

    with (
        rig.daemon(munge, home / "munged.log", (home / "munge.sock").exists),
        rig.daemon(["slurmctld", "-D"], home / "slurmctld.log", lambda: _listening(_SLURM_PORT)) as server,
        rig.daemon([*_WITHOUT_CGROUPS, "slurmd", "-D", "-N", "agent"], home / "slurmd.log", joined) as agent,
    ):
        yield Slurm(_output("sinfo", "--version").split()[-1], server, agent)
