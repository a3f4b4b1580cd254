"""Splits long lists into pages, in order of name. A `Link` header with `rel="next"` leads to the next page."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import nsmallest
from itertools import islice
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from litestar import Request, Response
from litestar.params import Parameter

from packhorse.formats.schema.problems import invalid
from packhorse.wire.api import MOST_ON_A_PAGE

_T = TypeVar("_T")
_MOST_EFFORT = 20_000  # the number of tasks that one page may examine, so that no list stalls the master


class PageNames(NamedTuple):
    """The names on one page, and whether another page follows."""

    names: list[str]
    more: bool


@dataclass(frozen=True)
class Page:
    """The page that a request asks for: at most `limit` items whose names sort after `after`."""

    request: Request[Any, Any, Any]
    after: str
    limit: int

    def cut(self, names: Iterable[str], effort: Callable[[str], int] = lambda name: 0) -> PageNames:
        """Choose this page's names. The page ends early once the sum of their `effort` passes a limit."""
        found = nsmallest(self.limit + 1, (each for each in names if each > self.after))
        spent = 0
        for index, name in enumerate(found):
            if index == self.limit or (index and spent > _MOST_EFFORT):
                return PageNames(found[:index], True)
            spent += effort(name)
        return PageNames(found, False)

    def cut_numbers(self, ascending_from: Callable[[int], Iterable[int]]) -> PageNames:
        if self.after and not (self.after.isascii() and self.after.isdecimal()):
            raise invalid("after must be a number here; follow the last page's Link header")
        found = list(islice(ascending_from(int(self.after or -1) + 1), self.limit + 1))
        return PageNames(list(map(str, found[: self.limit])), len(found) > self.limit)

    def reply(self, content: _T, cut: PageNames) -> Response[_T]:
        if not cut.more:
            return Response(content)
        query = [each for each in self.request.query_params.multi_items() if each[0] != "after"]
        link = f"{quote(self.request.url.path)}?{urlencode([*query, ('after', cut.names[-1])])}"
        return Response(content, headers={"Link": f'<{link}>; rel="next"'})


After = Annotated[str, Parameter(max_length=300, description="From the last page's `Link`.")]
Limit = Annotated[int, Parameter(ge=1, le=10 * MOST_ON_A_PAGE)]


def open_page(request: Request[Any, Any, Any], after: After = "", limit: Limit = MOST_ON_A_PAGE) -> Page:
    return Page(request, after, limit)
