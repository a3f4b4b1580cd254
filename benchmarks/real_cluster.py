"""Takes a snapshot of a real Kubernetes control plane, and checks each node's requests against `kubectl describe`.

The nodes are fake, and this program stands in for their kubelets. Run it where there is only loopback:

    unshare -n sh -c 'ip link set lo up; exec python -m benchmarks.real_cluster BIN_DIR'
"""

import argparse
import contextlib
import gzip
import json
import re
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import rig
from packhorse.formats.foreign.kubernetes import quantities
from packhorse.formats.snapshot import read_snapshot
from packhorse.model.capture import Capture

SAMPLE = Path(__file__).parent.parent / "tests" / "formats" / "kubernetes_cluster"
PODS = 26  # how many pods the sample's objects create
_HOST, _GPU = "127.0.0.1", "nvidia.com/gpu"

Kubectl = Callable[..., str]


@contextlib.contextmanager
def control_plane(programs: Path, home: Path) -> Iterator[Kubectl]:
    token, store, config = secrets.token_hex(16), f"http://{_HOST}:2379", home / "kubeconfig"
    (home / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": f"https://{_HOST}:6443", "certificate-authority": str(home / "apiserver.crt")}
    entries = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "c", "user": "c"}}
    listed = {f"{kind}s": [{"name": "c", kind: entry}] for kind, entry in entries.items()}
    config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "c"} | listed))

    def kubectl(*arguments: str, text: str = "", check: bool = True) -> str:
        command = [str(programs / "kubectl"), f"--kubeconfig={config}", f"--cache-dir={home}", *arguments]
        ran = subprocess.run(command, input=text, capture_output=True, text=True, check=False, env={})
        if check and ran.returncode:
            raise rig.RigError(ran.stderr)
        return ran.stdout

    with contextlib.ExitStack() as stack:

        def start(name: str, *flags: str, ready: Callable[[], object] = lambda: True) -> None:
            stack.enter_context(rig.daemon([programs / name, *flags], home / f"{name}.log", ready))

        start("etcd", f"--data-dir={home}/etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}")
        start(
            "kube-apiserver",
            *(f"--etcd-servers={store}", f"--cert-dir={home}", f"--bind-address={_HOST}"),
            *(f"--advertise-address={_HOST}", "--endpoint-reconciler-type=none", "--service-account-issuer=sample"),
            *(f"--service-account-{each}-file={home}/apiserver.key" for each in ("key", "signing-key")),
            f"--token-auth-file={home}/tokens.csv",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            ready=lambda: kubectl("get", "namespace", "default", check=False),
        )
        client = f"--kubeconfig={config}", "--leader-elect=false", "--secure-port=0"
        start("kube-controller-manager", *client, "--controllers=deployment,replicaset,daemonset,statefulset,job")
        start("kube-scheduler", *client)
        yield kubectl


def _node(name: str, zone: str, pool: str, taint: str = "", gpus: int = 0) -> dict[str, Any]:
    labels = {"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": zone, "pool": pool}
    rest = {"ephemeral-storage": "100Gi", "pods": "110", "example.com/dongle": "2"} | (
        {_GPU: str(gpus)} if gpus else {}
    )
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}] if taint else []},
        "status": {
            "capacity": {"cpu": "8", "memory": "32Gi"} | rest,
            "allocatable": {"cpu": "7910m", "memory": "31792968Ki"} | rest,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def populate(kubectl: Kubectl) -> None:
    nodes = [_node(f"n{number}", "ab"[number % 2], "general") for number in range(6)]
    nodes += [
        _node("gpu", "a", "gpu", _GPU, 4),
        _node("control", "a", "control", "node-role.kubernetes.io/control-plane"),
    ]
    kubectl("create", "-f", "-", text="".join(map(json.dumps, nodes)))
    kubectl("create", "-f", str(SAMPLE / "objects.yaml"))

    def bound() -> list[dict[str, Any]]:
        pods = json.loads(kubectl("get", "pods", "-A", "-o", "json"))["items"]
        return [each["metadata"] for each in pods if each["spec"].get("nodeName")]

    def set_status(*what: str, **status: object) -> None:
        kubectl("patch", *what, "--subresource=status", "-p", json.dumps({"status": status}))

    rig.wait_for(lambda: len(bound()) == PODS - 1, "all pods but one to be bound", pause_s=0.5)
    for pod in bound():
        set_status(
            "pod", pod["name"], "-n", pod["namespace"], phase="Succeeded" if pod["name"] == "done" else "Running"
        )
    kubectl("cordon", "n4")
    set_status("node", "n5", conditions=[{"type": "Ready", "status": "Unknown"}])


def described(text: str) -> dict[str, list[int]]:
    """Return each node's requested milli-cores, bytes of memory and disk, and GPUs, as kubectl describes them."""
    found = {}
    for name, table in re.findall(r"^Name: +(\S+).*?^Allocated resources:(.*?)^Events:", text, re.M | re.S):
        asked = dict(re.findall(r"^ +(\S+) +(\d\S*)", table, re.M))
        others = (quantities.whole(asked.get(each, "0")) for each in ("memory", "ephemeral-storage", _GPU))
        found[name] = [quantities.thousandths(asked["cpu"]), *others]
    return found


def requested(capture: Capture) -> dict[str, list[int]]:
    """Return the same amounts as `described`, from the snapshot as Packhorse loaded it."""
    asked = {job.key: job.spec.resources for job in capture.records.jobs}
    found = {machine.name: [0] * 4 for machine in capture.records.machines}
    for each in capture.records.assignments:
        more = asked[each.job].cpu_milli, asked[each.job].memory_bytes, asked[each.job].disk_bytes, len(each.gpus)
        found[each.machine] = list(map(sum, zip(found[each.machine], more, strict=True)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", type=Path, metavar="BIN_DIR", help="with etcd, kubectl and the control plane")
    parser.add_argument("--save", action="store_true", help="replace the tests' sample")
    asked = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this in a network namespace that has only loopback; see --help")
    with rig.scratch() as home, control_plane(asked.programs.resolve(), home) as kubectl:
        populate(kubectl)
        theirs = described(kubectl("describe", "nodes"))
        # Only now, since `describe` counts a terminating pod and Packhorse leaves it out.
        kubectl("run", "leaving", "--image=x", '--overrides={"spec": {"nodeName": "n0"}}')
        kubectl("delete", "pod", "leaving", "--wait=false")
        (file := home / "cluster.json").write_text(kubectl("get", "nodes,pods", "-A", "-o", "json"))
        ours = requested(read_snapshot(file))
        print(json.loads(kubectl("version", "-o", "json"))["serverVersion"]["gitVersion"])
        rig.print_table(("Node", "kubectl", "Packhorse"), ((name, str(theirs[name]), str(ours[name])) for name in ours))
        if asked.save:
            (SAMPLE / "cluster.json.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))
            (SAMPLE / "described.json").write_text(json.dumps(theirs) + "\n")
    sys.exit(ours != theirs)


if __name__ == "__main__":
    main()
