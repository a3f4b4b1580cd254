import pytest

from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.usage.csv_samples import read_usage
from packhorse.model.job import JobKey
from packhorse.model.quantities import MIB
from packhorse.model.usage import Sample

AT, WEB = 1_803_891_600, JobKey("default", "web")  # 2027-03-01T09:00Z


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "use.csv").write_text(text)
        return read_usage(tmp_path / "use.csv", "default", **options)

    return read


@pytest.mark.parametrize(
    "row",
    [
        "2027-03-01T09:00:00Z;0.5;256Mi",
        "2027-03-01 10:00:00+01:00;500m;268435456",
        "2027-03-01 09:00 UTC;0,5;268,435,456",
        f"{AT};0.50004;2.68435456e+08",
        f"{AT}000;500000000n;0,25 GiB",
        f"{AT}000000000;5e-1;268435456.2",
    ],
)
def test_each_spelling_is_the_same_sample(read, row):
    assert read(f"Job;Timestamp;CPU (cores);Memory\nweb;{row}\n", step_s=60) == {WEB: [Sample(AT, 60, 500, 256 * MIB)]}


def test_a_sample_lasts_for_its_tasks_usual_gap(read):
    offsets = {"a": (0, 60, 120, 9000, 9060, 9120), "b": (900, 600, 300, 0), "c": (7,)}
    rows = "".join(f"web,{task},{AT + each},1,1Gi\n" for task, its in offsets.items() for each in its)
    assert [each.seconds for each in read("job,task,time,cpu,memory\n" + rows)[WEB]] == [60] * 6 + [300] * 4 + [60]


def test_a_job_that_is_named_needs_no_column_or_is_picked_out(read):
    assert list(read(f"time,cpu,memory\n{AT},1,1Gi\n", job="web", step_s=60)) == [WEB]
    text = f"job,time,cpu,memory\nweb,{AT},1,1Gi\nOther Job,{AT},1,1Gi\n"
    assert list(read(text, job="web", step_s=60)) == [WEB]
    with pytest.raises(InvalidInputError, match="did you mean `web`"):
        read(text, job="webs")


@pytest.mark.parametrize(
    ("rows", "advice"),
    [
        ([], "no samples"),
        ([f"web,0,{AT},1,1Gi"], "--step 5m"),
        ([f"web,0,{AT},1,1Gi", f"web,0,{AT + 7200},1,1Gi"], "are 2h apart"),
        ([f"web,0,{AT},1,1Gi", f"web,0,{AT},2,1Gi"], "use.csv:3: line 2 has this task"),
        (["web,0,01/03/2027 09:00,1,1Gi"], "use.csv:2: time: "),
        (["web,0,1.80389E+12,1,1Gi"], "Unix seconds in full"),
        ([f"web,0,{AT},2500,1Gi"], "write 2500m"),
        ([f"web,0,{AT},-1,1Gi"], "not an amount of CPU"),
        ([f"web,0,{AT},1,512"], "if these are not bytes, add a unit"),
        ([f'web,0,{AT},1,"1,024Mi"'], "could be 1.024Mi or 1024Mi"),
        ([f"Web,0,{AT},1,1Gi"], "did you mean `web`"),
    ],
)
def test_what_would_be_misread_is_refused(read, rows, advice):
    with pytest.raises(InvalidInputError) as raised:
        read("\n".join(["job,task,time,cpu,memory", *rows]))
    assert advice in str(raised.value)
