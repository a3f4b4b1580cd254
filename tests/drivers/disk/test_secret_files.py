"""Each new attempt has the present values of its secrets, whatever the last one did to their files."""

import pytest
from msgspec import structs

from packhorse.model.secret import SecretUse
from tests.rigs.standalone_agent import StandaloneAgent, soon, story

pytestmark = pytest.mark.real


@pytest.mark.parametrize(
    "mischief",
    [
        "true",
        "rm -r keys",
        "rm keys/pw; ln -s OUTSIDE/pw keys/pw",
        "rm -r keys; ln -s OUTSIDE keys",
        "rm keys/pw; mkdir keys/pw; ln -s OUTSIDE keys/pw/link",
        "rm keys/pw; mkfifo keys/pw",
    ],
)
@story
async def test_a_restart_gets_the_new_value_and_nothing_outside_is_written(tmp_path, mischief):
    (outside := tmp_path / "outside").mkdir()
    (outside / "pw").write_text("untouched")
    script = "echo $PW $(cat keys/pw); [ $PACKHORSE_ATTEMPT = 1 ] || exit; until [ -e go ]; do sleep 0.05; done; "
    script += "echo $(cat keys/pw); "
    fields = {"secrets": {"pw": SecretUse(env="PW", file="keys/pw")}, "secret_values": {"pw": b"old"}, "retries": 1}
    async with StandaloneAgent(tmp_path / "home") as agent:
        assignment = await agent.start(1, f"{script}{mischief.replace('OUTSIDE', str(outside))}; exit 1", **fields)
        assignment.template = structs.replace(assignment.template, secret_values={"pw": b"new"})
        if mischief == "true":
            agent.runner._state.save(assignment)
            await agent.restart()
            await soon(lambda: 1 in agent.runner.attempts and agent.runner.attempts[1].running_part("main"))
        (agent.host.workspace.directory(assignment) / "go").touch()
        await agent.ended(1)
        assert agent.log(1) == "old old\nold\nnew new\n"
    assert [(each.name, each.read_text()) for each in outside.iterdir()] == [("pw", "untouched")]
