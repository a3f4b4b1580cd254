from packhorse.model.inventory import Layer
from packhorse.supervisor.retention import AssetEntry, size_bytes, to_evict

BASE = Layer("base", 100)
ITEMS = [
    AssetEntry(key=key, is_image=True, names=[], layers=(BASE, Layer(key, 10)), used_at=at, ours=key != "theirs")
    for at, key in enumerate(["busy", "theirs", "old", "middle", "new"])
]


def evicted(stale_before=0, short_bytes=0):
    return [each.key for each in to_evict(ITEMS, {"busy"}, stale_before, short_bytes)]


def test_what_is_stale_goes_without_pressure_unless_it_is_in_use():
    assert (evicted(), evicted(stale_before=3)) == ([], ["theirs", "old"])


def test_under_pressure_the_least_recently_used_go_and_a_shared_layer_frees_nothing():
    assert (size_bytes(ITEMS), evicted(short_bytes=11)) == (150, ["old", "middle"])
