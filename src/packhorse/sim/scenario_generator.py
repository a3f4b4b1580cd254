"""Generates a random scenario from a seed, for `sim chaos`.

For the first five minutes, jobs of every kind arrive and change while machines, masters and the network fail. Then
every fault is repaired, and the cell must converge. Last, all jobs are stopped, and the cell must converge again.

All draws come from one generator, so adding or reordering a draw changes the scenario of every seed.
"""

import random
from collections.abc import Iterator, Sequence
from typing import Any

Document = dict[str, Any]

_FAULTS_END_S, _SETTLED_S, _END_S = 300, 1020, 1160
_EXTERNAL = ({"scheduler": "s1"}, {"scheduler": "s1"}, {"scheduler": "s2"}, {"framework": "offers"})
_NAMESPACES = ("a", "b", "default")


def generate_scenario(seed: int) -> Document:
    return _Generator(seed).generate()


def is_recovery(event: Document) -> bool:
    """Return whether the event belongs to the final phase, which repairs all faults and checks convergence."""
    return float(event["at"].removesuffix("s")) > _FAULTS_END_S


class _Generator:
    def __init__(self, seed: int) -> None:
        self._seed, self._random = seed, random.Random(seed)
        self._names = [f"m{number}" for number in range(self._random.randint(3, 7))]
        self._jobs: dict[str, Document] = {}
        self._bad_machines = self._random.sample(self._names, self._random.choice([0, 0, 1]))  # they fail every task

    def generate(self) -> Document:
        pick, gap = self._pick, self._random.choice([8, 15, 30])
        events = [
            *self._work(),
            *self._machine_faults(gap),
            *self._maintenance(),
            *self._masters_faults(),
            *self._network_faults(),
        ]
        if with_external := self._seed % 3 == 0:
            events += self._external(events)
        events += self._processes_faults()
        events = sorted(events, key=lambda each: each["at"]) + self._recovery(with_external=with_external)
        machine = {"cpu": 8, "memory": "32Gi", "gpus": 2}
        reserved = {"count": 1, "resources": {"cpu": 4, "memory": "4Gi"}}
        return {
            "seed": self._seed,
            "until": f"{_END_S + 1}s",
            "masters": pick([1, 3, 3]),
            "settings": {
                "lend_after": pick(["20s", "5m"]),
                "usage_every": pick(["20s", "1m"]),
                "slot_life": "3m",
                "rebalance_every": ("auto", "20s")[self._seed % 2],
            },
            "machines": [
                {"name": name, "zone": f"z{at % 2}", "rack": f"r{at % 3}"} | machine
                for at, name in enumerate(self._names)
            ],
            "namespaces": [
                {"name": "a", "preemption_budget": pick(["15%", "100%"]), "reserved": [reserved] * pick([0, 1])},
                {"name": "b", "preemption_budget": "50%", "quota": {"batch": {"cpu": 12}, "production": {"tasks": 6}}},
            ],
            "events": [each | {"at": f"{each['at']:.2f}s"} for each in events],
        }

    def _pick(self, choices: Sequence[Any]) -> Any:
        return self._random.choice(choices)

    def _times(self, mean_gap_s: float) -> Iterator[float]:
        """Yield the times of a Poisson process, until the faults end."""
        at_s = 0.0
        while (at_s := at_s + self._random.expovariate(1 / mean_gap_s)) < _FAULTS_END_S:
            yield at_s

    def _some(self, **chances: tuple[float, Any]) -> Document:
        """Keep each field with its own probability. Each argument is a pair of the probability and the value."""
        return {name: value for name, (chance, value) in chances.items() if self._random.random() < chance}

    def _work(self) -> Iterator[Document]:
        pick = self._pick
        for at_s in (0.5, 0.6, 0.7, *self._times(14)):
            known = pick(list(self._jobs.values())) if self._jobs and at_s > 1 else None
            verbs = ["new"] * 4 + ["update"] * 3 + ["edit", "scale", "stop", "promote", "job"]
            verb = pick(verbs) if known else "new"
            if known is None or verb == "new":
                yield {"at": at_s, "run": (job := self._new_job()), "behave": self._behaviour(job)}
            elif verb == "update":
                job = self._jobs[known["name"]] = known | {"env": {"V": str(self._random.randrange(3))}}
                yield {"at": at_s, "run": job, "behave": self._behaviour(job)}
            elif verb == "edit":
                job = self._jobs[known["name"]] = known | self._edit(known)
                yield {"at": at_s, "run": job}
            else:
                more: Document = {
                    "scale": {"replicas": pick([0, 1, 2, 4])},
                    "job": {"behave": pick([{"healthy": True}, {"healthy": False}, {"usage": self._usage()}])},
                }
                yield {"at": at_s, verb: known["name"], "namespace": known["namespace"]} | more.get(verb, {})

    def _edit(self, job: Document) -> Document:
        """Return a change to the job that restarts no task."""
        pick = self._pick
        check = {"command": pick(["x", "y"]), "interval": "10s", "startup": "30s"}
        of_batch = [{"max_runtime": pick(["30s", "5m"])}, {"retries": pick([0, 2])}]
        edit: Document = pick([{"stop_grace": "8s"}, *(of_batch if job["kind"] == "batch" else [{"health": check}])])
        return edit

    def _new_job(self) -> Document:
        pick, name = self._pick, f"j{len(self._jobs)}"
        kind, namespace = pick(["service"] * 4 + ["batch"] * 4 + ["system"]), pick(_NAMESPACES)
        job: Document = {
            "name": name,
            "namespace": namespace,
            "kind": kind,
            "command": "x",
            "priority": pick([0, 100, 150, 200, 250]),
        }
        job |= {"resources": {"cpu": pick([0.5, 1, 2, 4]), "gpu": pick([0, 0, 0, 0.5, 1])}}
        job["resources"] |= self._some(memory=(0.2, "20Gi"))
        job |= self._some(observe=(0.4, {"history": "30s"}), sizing=(0.1, "declared"))
        job |= self._some(
            image=(0.3, "app:1"),
            ports=(0.4, pick([{"p": {}}, {"p": {"host": 9000}}])),
            constraints=(0.15, pick(["zone == z0", f"machine != {pick(self._names)}"])),
            stateful=(0.1, True),
            stop_grace=(0.3, "5s"),
            labels=(0.2, {"tier": "x"}),
            anti_affinity=(0.08, {"labels": {"tier": "x"}, "within": pick(["machine", "zone"])}),
        )
        if kind == "system":
            job |= {"resources": {"cpu": 0.5}}
        else:
            job |= {"replicas": pick([1, 1, 2, 3, 4])} | self._placement_fields(job)
        tied = {"stateful", "gang", "volumes", "at_most_once"} & job.keys()
        job |= self._some(movable=(0.5 * (kind == "batch" and not tied), True))
        job |= self._batch_fields(namespace) if kind == "batch" else self._service_fields(kind)
        if job.get("gang"):
            job = {key: value for key, value in job.items() if key not in ("parallelism", "update")}
        self._jobs[name] = job
        return job

    def _placement_fields(self, job: Document) -> Document:
        pick = self._pick
        on_silence: Document = pick([{}, {"at_most_once": True}, {"lost_after": pick(["10s", "3m"])}])
        shape: Document = pick(
            [{}] * 4 + [{"gang": True}, {"volumes": {"data": "data"}}, {"spread": {"host": "require"}}]
        )
        purchases = ["spot"] * (job["priority"] < 200) + ["reserved"] * (job["namespace"] == "a") + ["internal"]
        return on_silence | shape | self._some(purchase=(0.25, pick(purchases)), max_per_machine=(0.1, 1))

    def _batch_fields(self, namespace: str) -> Document:
        earlier = [name for name, job in self._jobs.items() if job["namespace"] == namespace]
        return self._some(
            retries=(0.6, self._pick([1, 2])),
            max_runtime=(0.4, "2m"),
            over_quota=(0.5, "queue"),
            parallelism=(0.2, 2),
            schedule=(0.1, "*/2 * * * *"),
            after=(0.2 * bool(earlier), earlier[-1:]),
        )

    def _service_fields(self, kind: str) -> Document:
        update = {"deadline": "90s", "soak": "10s", "trial": "1m"}
        update |= self._some(canary=(0.3, 1), max_unavailable=(0.3, 1), auto_revert=(0.15, False))
        update |= self._some(max_surge=(0.4 * ("max_unavailable" in update and "canary" not in update), 0))
        update |= self._some(promote=(0.6 * ("canary" in update), "manual"))
        check = {"command": "x", "interval": "20s", "startup": "30s"}
        return {"update": update} | self._some(health=(0.25, check), liveness=(0.1, check))

    def _usage(self) -> Document:
        return {"cpu": self._pick([0.1, 0.1, 1, 5]), "memory": self._pick(["50Mi", "50Mi", "4Gi", "20Gi"])}

    def _behaviour(self, job: Document) -> Document:
        pick = self._pick
        usual = {"startup": pick(["0s", "3s"]), "shutdown": pick(["0s", "4s", "1h"])} | self._some(
            usage=(0.5, self._usage())
        )
        usual |= {"fails_on": self._bad_machines} if self._bad_machines else {}
        if job["kind"] == "batch":
            return usual | {"runtime": f"{self._random.randint(5, 100)}s", "exit_code": pick([0, 0, 0, 1])}
        flaw: Document = pick([{}] * 6 + [{"healthy": False}, {"runtime": pick(["20s", "45s"]), "exit_code": 1}])
        return usual | flaw

    def _machine_faults(self, gap_s: float) -> Iterator[Document]:
        pick = self._pick
        for at_s in self._times(2 * gap_s):
            failure, repair = pick([("fail", "recover"), ("partition", "heal"), ("kill_agent", "start_agent")])
            victims = self._random.sample(self._names, pick([1, 1, 1, 2, len(self._names) - 1]))
            yield {"at": at_s, failure: victims}
            yield {"at": min(at_s + pick([1, 10, 45, 100, 200]), _FAULTS_END_S), repair: victims}

    def _maintenance(self) -> Iterator[Document]:
        pick = self._pick
        for at_s in self._times(80):
            name = pick(self._names)
            yield {"at": at_s} | pick(
                [
                    {"drain": name} | self._some(deadline=(0.5, "20s")),
                    {"cordon": name},
                    {"abandon": name},
                    {"taint": name, "taints": pick(["slow:avoid", "broken:evict"])},
                    {"error_rate": "50%", "namespace": pick(_NAMESPACES[:2])},
                ]
            )
        yield from ({"at": at_s, "rebalance": True} for at_s in self._times(50))

    def _processes_faults(self) -> Iterator[Document]:
        """Yield faults of the leader's shards and of its writer."""
        for at_s in self._times(40):
            for_s = f"{self._pick([1, 3, 30])}s"
            faults = [{"kill_shard": True}, {"freeze_shard": for_s}, {"kill_writer": True}, {"freeze_writer": for_s}]
            yield {"at": at_s} | self._pick(faults)

    def _masters_faults(self) -> Iterator[Document]:
        """Yield faults of the masters, the database and the wall clock.

        A master that starts takes its time from the wall clock, so the clock steps only while a leader can observe it.
        """
        pick, quiet_from_s = self._pick, 0.0
        for at_s in self._times(25):
            for_s = pick([1, 2, 5, 15, 40])
            fault = pick(
                [
                    *(
                        {verb: f"{for_s}s"}
                        for verb in ("kill_master", "freeze_master", "freeze_master", "database_down")
                    ),
                    {"restart_master": True},
                    {"fail_commit": pick(["refused", "ambiguous", "repeated"])},
                    {"step_clock": pick(["-1h", "-10s", "30s", "1d"])},
                ]
            )
            if "step_clock" not in fault:
                quiet_from_s = max(quiet_from_s, at_s + for_s + 5)
            if "step_clock" not in fault or at_s > quiet_from_s:
                yield {"at": at_s} | fault

    def _network_faults(self) -> Iterator[Document]:
        pick = self._pick
        for at_s in self._times(70):
            faults = self._some(drop=(0.5, pick(["1%", "10%"])), repeat=(0.6, "20%"), delay=(0.6, pick(["1s", "8s"])))
            yield {"at": at_s, "network": faults | {"commit": pick(["0s", "200ms", "2s"])}}

    def _external(self, events: list[Document]) -> list[Document]:
        """Assign about half of the jobs to external schedulers, and return the scheduler and lease events."""
        pick = self._pick
        placed_by = {name: pick(["default"] * 3 + ["s1", "s1", "s2", "offers"]) for name in self._jobs}
        for event in (each for each in events if "run" in each and each["run"]["kind"] != "system"):
            event["run"] = event["run"] | {"scheduler": placed_by[event["run"]["name"]]}
        schedulers = [
            {"at": at_s, "for": pick(["5s", "40s", "2m"])} | pick(_EXTERNAL) | {"lag": pick(["0s", "1s", "3s", "12s"])}
            for at_s in self._times(10)
        ]
        return schedulers + [
            {"at": at_s, "lease": self._function(), "for": pick(["0s", "1m", "4m"])} for at_s in self._times(12)
        ]

    def _function(self) -> Document:
        pick = self._pick
        function = {"name": pick(["f0", "f1"]), "namespace": pick(_NAMESPACES[:2]), "priority": pick([0, 0, 100, 200])}
        function |= {"resources": {"cpu": pick([1, 1, 2]), "memory": "1Gi", "gpu": pick([0, 0, 0.5])}}
        return function | {"ttl": pick(["10s", "40s"])} | self._some(idle=(0.5, True), apart=(0.3, "tenant"))

    def _recovery(self, *, with_external: bool) -> list[Document]:
        """Repair every fault and expect the cell to converge. Then stop every job, and expect it to converge again."""
        repairs: list[Document] = [{verb: self._names} for verb in ("recover", "heal", "undrain", "uncordon")]
        repairs.insert(0, {"network": {"drop": "0%"}})
        repairs += _EXTERNAL if with_external else ()
        ends = [{"stop": name, "namespace": job["namespace"]} for name, job in self._jobs.items()]
        timed = [end for end in ends if "schedule" in self._jobs[end["stop"]]]
        return [
            *({"at": _FAULTS_END_S + 1} | each for each in (*repairs, *timed)),
            {"at": _SETTLED_S + 0.37, "expect": "settled"},
            *({"at": _SETTLED_S + 1} | each for each in ends),
            {"at": _END_S + 0.37, "expect": "settled"},
        ]
