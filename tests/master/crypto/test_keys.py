from packhorse.master.crypto.authority import Authority, new_authority
from packhorse.master.crypto.keys import Keys, open_keyring
from packhorse.model import event as events
from packhorse.model.access import Credential
from packhorse.wire.settings import ClientSettings
from packhorse.wire.tokens import JoinToken, digest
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


def test_a_cell_from_before_keyrings_keeps_its_authority_and_tokens(tmp_path):
    harness, keys, authority = Harness(), Keys(tmp_path), new_authority()
    (tmp_path / "ca-key.pem").write_bytes(authority)
    (tmp_path / "join-token").write_text(str(JoinToken("old-join", Authority(authority).der)))
    ClientSettings("https://a:1", "old-admin").save(tmp_path / "client.toml")
    for subject in ("admin", "join"):
        harness.cell.apply(Credential(subject=subject, digest=digest(f"old-{subject}")))
    keyring = keys.repairs(harness.cell).keyring
    kept = open_keyring(keys.vault.key, keyring)
    assert (kept.authority, kept.tokens) == (authority, {"admin": "old-admin", "join": "old-join"})
