"""Summarises what was left out of a cluster or assumed about it."""

from collections import Counter

from packhorse.model.quantities import count

_MOST_LINES = 40


class Notes:
    """Counts notes by reason, and gives one line for each reason, with its count and an example."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._examples: dict[tuple[str, str, str], str] = {}

    def left_out(self, noun: str, why: str, example: str, number: int = 1) -> None:
        self.add("left out", noun, why, example, number)

    def assumed(self, noun: str, what: str, example: str, number: int = 1) -> None:
        self.add("assumed", noun, what, example, number)

    def add(self, heading: str, noun: str, text: str, example: str, number: int = 1) -> None:
        self._counts[heading, noun, text] += number
        self._examples.setdefault((heading, noun, text), example)

    def lines(self) -> list[str]:
        common = self._counts.most_common()
        lines = [
            f"{heading}: {count(number, noun)} ({self._examples[heading, noun, text]}{', ...' * (number > 1)}): {text}"
            for (heading, noun, text), number in sorted(common[:_MOST_LINES], key=lambda each: each[0][0], reverse=True)
        ]
        if rest := common[_MOST_LINES:]:
            lines.append(f"and {len(rest):,} rarer notes, about {count(sum(number for _, number in rest), 'object')}")
        return lines
