"""Holds the cell's idempotency records in memory."""

from collections import Counter, OrderedDict

from packhorse.model.idempotency import IdempotencyRecord

_OVERHEAD_BYTES = 500  # what a record counts for, apart from its answer


class IdempotencyCache:
    """The idempotency records that have not expired, and how much memory each token's records take."""

    def __init__(self) -> None:
        self._oldest_first = OrderedDict[tuple[str, str], IdempotencyRecord]()
        self.size_bytes = Counter[str]()  # by holder

    def get(self, holder: str, key: str) -> IdempotencyRecord | None:
        return self._oldest_first.get((holder, key))

    @property
    def oldest_s(self) -> float:
        """The cell time of the oldest record, or infinity if there is none."""
        return next((each.at_s for each in self._oldest_first.values()), float("inf"))

    def put(self, record: IdempotencyRecord) -> None:
        self._oldest_first[record.holder, record.key] = record
        self.size_bytes[record.holder] += _OVERHEAD_BYTES + len(record.sealed_answer)

    def expire(self, before_s: float) -> None:
        while self.oldest_s < before_s:
            _, record = self._oldest_first.popitem(last=False)
            self.size_bytes[record.holder] -= _OVERHEAD_BYTES + len(record.sealed_answer)
        self.size_bytes = +self.size_bytes  # drops the holders that have nothing left
