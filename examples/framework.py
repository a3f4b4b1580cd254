"""A framework that renders twelve frames, in whatever room it is offered.

packhorse token create render --role scheduler -n default --out render.toml
PACKHORSE_CONFIG=render.toml python examples/framework.py
"""

from packhorse.client import Client, Quantities
from packhorse.scheduling import Framework, Offer

TASK = {"kind": "batch", "command": "echo rendered frame $FRAME", "resources": {"cpu": 2, "memory": "256Mi"}}
NEEDS = Quantities(cpu_milli=2000, memory_bytes=256 * 2**20)


def render(cell: Client, frames: list[int]) -> None:
    left = list(frames)

    def answer(offer: Offer) -> None:
        taken = left[: offer.holds(NEEDS)]
        if offer.accept(*({"name": f"frame-{frame}", "env": {"FRAME": str(frame)}} for frame in taken)):
            del left[: len(taken)]
        elif not left:
            offer.decline(1, everywhere=True)  # it stays, since a frame that is preempted will need another offer
            if all(cell.summary(f"frame-{frame}").ended for frame in frames):
                framework.stop()

    framework = Framework(cell, "render", TASK, answer)
    framework.run()


if __name__ == "__main__":
    with Client.from_environment() as cell:
        render(cell, frames := list(range(12)))
        for frame in frames:
            print(b"".join(cell.logs(f"frame-{frame}")).decode(), end="")
