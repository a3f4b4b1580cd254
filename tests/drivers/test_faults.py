"""A failure to set a process up is its machine's, unless it would be the same on any."""

import contextlib
import http.server
import os
import resource
import threading

import psutil
import pytest

from packhorse.drivers.linux.cgroups import Cgroup
from packhorse.model.assets import Assets
from packhorse.model.job import Limits
from packhorse.model.parts import Artifact, Part, PartRole
from tests.rigs.exits import Exits, order
from tests.rigs.real import free_port
from tests.rigs.standalone_agent import StandaloneAgent, own_cgroups, soon, story

pytestmark = pytest.mark.real


def verdict(exited):
    return "machine" if (exited.displaced, exited.code) == (True, None) else exited.code


@story
async def test_what_is_plainly_the_jobs_fault_stays_a_failure(tmp_path):
    async with StandaloneAgent(tmp_path) as agent:
        exits = Exits(agent)
        order(agent, 1, ("no-such-program",))
        order(agent, 2, ("./script",), files={"script": "not executable"})
        order(agent, 3, ("true", "x" * 200_000))
        order(agent, 4, "true", files={"x" * 300: ""})
        assert [verdict(await exits.of(number)) for number in (1, 2, 3, 4)] == [127] * 4


@story
async def test_a_cgroup_that_cannot_be_made_displaces_the_task(tmp_path):
    async with StandaloneAgent(tmp_path, cgroups=Cgroup(1, {"pids": "/proc/nowhere"})) as agent:
        exits = Exits(agent)
        order(agent, 1, "true")
        assert verdict(await exits.of(1)) == "machine"


@story
async def test_a_keeper_that_cannot_fork_displaces_whichever_part_was_next(tmp_path):
    group = own_cgroups().without("memory", "cpu", "cpuacct", "blkio").child(f"packhorse-test-{os.getpid()}")
    async with StandaloneAgent(tmp_path) as agent:
        exits = Exits(agent)
        keeper = psutil.Process((await agent.start(1, "exec sleep 600")).progress.pid).parent()
        group.create(100, Limits(processes=1))
        try:
            (group.directory / "cgroup.procs").write_text(str(keeper.pid))
            order(agent, 2, "true")
            order(agent, 3, "true", before_main=(Part("first", PartRole.INIT, None, "true"),))
            order(agent, 4, "true", before_main=(Part("side", PartRole.SIDECAR, None, "true"),))
            assert [verdict(await exits.of(number)) for number in (2, 3, 4)] == ["machine"] * 3
        finally:
            keeper.kill()
            await soon(lambda: not group.members())
            group.remove()


@story
async def test_a_keeper_or_its_child_without_descriptors_displaces_the_task(tmp_path):
    async with StandaloneAgent(tmp_path) as agent:
        exits = Exits(agent)
        keeper = psutil.Process((await agent.start(1, "exec sleep 600")).progress.pid).parent()
        most, held, details = keeper.rlimit(resource.RLIMIT_NOFILE)[1], keeper.num_fds(), set()
        for spare in range(6):  # so each of its steps fails in turn, and at last one in the child
            keeper.rlimit(resource.RLIMIT_NOFILE, (held + spare, most))
            order(agent, 2 + spare, "true")
            exited = await exits.of(2 + spare)
            assert verdict(exited) in ("machine", 0)
            details.add(exited.detail.partition(":")[0])
        assert {"could not start", "could not set up the task"} <= details


@contextlib.contextmanager
def serving_statuses():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(int(self.path[1:]))
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("answer", "whose"), [(None, "machine"), (503, "machine"), (404, 127), (200, 127)])
@story
async def test_a_download_is_the_machines_only_if_the_server_gave_no_real_answer(tmp_path, answer, whose):
    async with StandaloneAgent(tmp_path) as agent:
        with serving_statuses() as url:
            exits = Exits(agent)
            artifact = Artifact(
                url=f"{url}/{answer}" if answer else f"http://127.0.0.1:{free_port()}/", sha256="0" * 64
            )
            order(agent, 1, "true", artifacts={"a": artifact}, assets=Assets("default", artifacts=(artifact,)))
            assert verdict(await exits.of(1)) == whose
