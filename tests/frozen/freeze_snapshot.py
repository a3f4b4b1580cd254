"""Makes the sample of the current snapshot format: `python -m tests.frozen.freeze_snapshot`. Never remake a sample."""

from pathlib import Path

from packhorse.control.whatif.secret_hiding import hidden
from packhorse.formats.snapshot import FORMAT, write_snapshot
from packhorse.model import event as events
from packhorse.model.inventory import CachedAsset, Inventory
from packhorse.model.machine import Driver
from packhorse.model.secret import Secret
from packhorse.model.usage import Sample
from tests.rigs.harness import Harness, key, machine

SAMPLES = Path(__file__).with_name("snapshots")


def busy_cell():
    """Build a cell with a preemption, a volume, usage history, a paused update and three waiting tasks."""
    harness = Harness(*(machine(f"m{n}", 8, 32, gpus=2, rack=f"r{n // 2}", drivers=tuple(Driver)) for n in range(4)))
    harness.namespace("team", quota={"batch": {"gpu": 16}})
    harness.handle(events.PutSecret(Secret("default", "word", b"sealed", is_text=True, set_at=0)))
    harness.handle(events.InventoryReported(Inventory("m0", (CachedAsset.nominal("app:1"),))))
    harness.run("train", namespace="team", kind="batch", replicas=10, resources={"gpu": 1})
    harness.run("db", volumes={"data": "data"}, constraints="machine == m0", secrets={"word": {"env": "WORD"}})
    harness.run("model", resources={"gpu": 0.5})
    for version in "12":
        harness.run(replicas=4, env={"V": version}, ports={"http": {}}, update={"canary": 1, "promote": "manual"})
        harness.obey()
    hours = range(int(harness.now.wall_s) - 2 * 86_400, int(harness.now.wall_s), 3600)
    harness.handle(events.Seed(key("db"), [Sample(at, 3600, 700, 2**26) for at in hours]))
    return harness


if __name__ == "__main__":
    content = write_snapshot(hidden(busy_cell().controller.capture()))
    with (SAMPLES / f"{FORMAT}.snapshot").open("xb") as file:
        file.write(content)
