import pytest

from packhorse.files import SetupError
from packhorse.master.crypto.keys import Keys, open_keyring
from packhorse.model import event as events
from packhorse.model.access import Credential
from packhorse.wire.tokens import digest
from tests.rigs.harness import Harness


def test_a_revoked_token_of_the_masters_is_replaced_at_a_takeover_and_the_other_is_kept(tmp_path):
    harness, keys = Harness(), Keys(tmp_path)
    harness.handle(keys.repairs(harness.cell))
    assert keys.repairs(harness.cell) is None
    harness.handle(events.RevokeToken("join"))
    before, repairs = keys.contents, keys.repairs(harness.cell)
    after = open_keyring(keys.vault.key, repairs.keyring)
    assert [after.tokens[name] == before.tokens[name] for name in ("admin", "join")] == [True, False]
    assert [each.digest for each in repairs.credentials] == [digest(after.tokens["join"])]


def test_a_cell_that_has_tokens_is_never_given_a_new_authority(tmp_path):
    harness, keys = Harness(), Keys(tmp_path)
    harness.cell.apply(Credential(subject="admin", digest=digest("token")))
    with pytest.raises(SetupError, match="tokens but no keyring"):
        keys.repairs(harness.cell)
    assert not keys.path.exists()
