"""A Docker daemon that comes late, or dies without stopping its containers."""

import signal
import time

from tests.rigs.container_cell import ContainerCell
from tests.rigs.real import until


def test_names_work_if_the_agent_came_first_and_a_killed_engines_containers_are_not_given_up(tmp_path):
    with ContainerCell(tmp_path, {"d": "docker"}, ("--service-addresses",)) as container_cell:
        engine = container_cell.engines["d"]
        container_cell.restart_agent("d", meanwhile=engine.stop)
        engine.start()
        script = "echo hi > index.html; httpd -p 80; until [ -e go ]; do sleep 0.1; done"
        side = {"name": "side", "command": "until [ -e first ]; do sleep 0.1; done"}
        task = container_cell.serve("web", script, ports={"http": {"to": 80}}, sidecars=side)
        assert container_cell.inside("web", "timeout 5 wget -qO- web.default.packhorse") == "hi\n"

        scratch = tmp_path / f"d/work/{task.assignment}/scratch"
        engine.stop(signal.SIGKILL)
        try:
            until(lambda: not container_cell.client.endpoints("web").endpoints)
            container_cell.restart_agent("d")
            (scratch / "first").touch()
            time.sleep(7)  # longer than a container that had ended would be waited for
            assert container_cell.client.status("web").tasks[0].attempt == 1
            (scratch / "go").touch()
            until(lambda: "stopped with its container engine" in container_cell.client.status("web").tasks[0].reason)
            assert container_cell.client.status("web").tasks[0].failures == 0
        finally:
            container_cell.engines.clear()  # there is no daemon to ask; its namespace ends with the cell
