"""Which of a machine's GPUs a task gets."""

from packhorse.cell.need import Need


def choose_devices(gpu_free: list[int], need: Need, share: int) -> tuple[int, ...]:
    """The fullest devices that still have room, which keeps idle ones whole."""
    with_room = sorted((free, device) for device, free in enumerate(gpu_free) if free >= share)
    return tuple(sorted(device for _, device in with_room[: need.devices]))
