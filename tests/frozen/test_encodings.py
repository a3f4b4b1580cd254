from tests.frozen.freeze_encodings import encodings, pinned


def test_no_stored_or_sent_name_has_changed():
    """To rename a field in the code, keep its encoded name with `msgspec.field(name=...)`."""
    assert sorted(pinned() - encodings()) == []
