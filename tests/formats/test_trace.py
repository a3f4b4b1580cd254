import pytest

from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.trace import read_machines, read_tasks

CLEAN = "sn,cpu_milli,memory_mib,gpu,model\né1,64000,262144,2,P100\nn2,32000,1024,0,\n"


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        path = tmp_path / "list.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return saved


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("\n", "\r\n"),
        "Our machines, May\n\n" + CLEAN.replace("\nn2", "\n,,,,\n\nn2"),
        CLEAN.replace("sn,cpu_milli,memory_mib", "Name, CPU Milli ,MEMORY_MIB"),
        CLEAN.replace("64000", '"64,000"').replace("32000", "32000.0").replace("0,\n", "\n"),
    ],
)
def test_however_it_is_saved_it_is_the_same_list(saved, content):
    machines = read_machines(saved(content))
    assert [(each.name, each.cpu_milli, each.memory_bytes >> 20, each.gpus) for each in machines] == [
        ("é1", 64000, 262144, 2),
        ("n2", 32000, 1024, 0),
    ]


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (CLEAN.replace("64000", "lots"), r"list.csv:2: cpu_milli: expected a whole number"),
        (CLEAN.replace("64000", "-4"), r"list.csv:2: cpu_milli"),
        (CLEAN.replace("64000", "64.000"), r"could be 64 or 64000"),
        (CLEAN.replace("64000", "64,000"), r"list.csv:2: this row has 6 cells"),
        (CLEAN.replace("n2", "é1"), r"list.csv:3: sn: é1 is already on line 2"),
        (CLEAN + "Total,96000,263168,2,\n", r"list.csv:4: this looks like a row of totals"),
        (CLEAN.replace("memory_mib", "memory"), r"list.csv:1: the header lacks memory_mib"),
    ],
)
def test_a_bad_list_names_the_line_and_column(saved, content, advice):
    with pytest.raises(InvalidInputError, match=advice):
        read_machines(saved(content))


def test_gpu_columns_are_optional(saved):
    rows = "name,cpu_milli,memory_mib,num_gpu,gpu_milli\na,1,1,,\nb,1,1,2,\nc,1,1,1,460\nd,1,1,,300\ne,1,1,0,1000\n"
    assert [task.resources.gpu_milli for task in read_tasks(saved(rows))] == [0, 2000, 460, 300, 0]
    assert read_tasks(saved("name,cpu_milli,memory_mib\na,1,1"))[0].resources.gpu_devices == 0
