import pytest

from packhorse.master.processes.counts import ProcessCounts


@pytest.mark.parametrize(
    ("cores", "asked", "machines", "shards"),
    [
        (16, None, 99, 0),
        (16, None, 100, 1),
        (16, None, 10_000, 4),
        (4, None, 30_000, 2),
        (2, None, 30_000, 1),
        (1, None, 30_000, 0),
        (16, 0, 30_000, 0),
        (1, 3, 0, 3),
    ],
)
def test_the_number_of_shards_follows_the_cores_and_the_cell(cores, asked, machines, shards):
    assert ProcessCounts(cores, asked).shards(machines) == shards
