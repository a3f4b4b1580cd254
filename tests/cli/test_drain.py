from types import SimpleNamespace

from packhorse.cli.cell.machines import _wait_for_drain


def test_a_drain_of_many_machines_names_every_lasting_blocker_once_and_ten_at_a_time(capsys):
    held = [SimpleNamespace(name=f"m{n}", drain_waits_for=["web"]) for n in range(25)]
    replies = iter([held, held, held, [SimpleNamespace(name="m0", drain_waits_for=[])]])
    _wait_for_drain(SimpleNamespace(machines=lambda *_: next(replies)), held, 30)
    lines = "".join(capsys.readouterr()).splitlines()
    assert [line for line in lines if "waits" in line] == [f"m{n} waits for web" for n in range(25)]
    assert lines[10] == lines[21] == "and more; 25 of 25 machines still have tasks"
