"""Long lists come in pages, in order of name. A `Link` header with `rel="next"` leads to the rest."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import nsmallest
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from litestar import Request, Response
from litestar.params import Parameter

from packhorse.formats.schema.problems import invalid
from packhorse.wire.api import MOST_ON_A_PAGE

_T = TypeVar("_T")
_MOST_EFFORT = 20_000  # tasks that one page may look at, so that no list holds up the master for long


class Cut(NamedTuple):
    names: list[str]
    more: bool


@dataclass(frozen=True)
class Page:
    request: Request[Any, Any, Any]
    after: str
    limit: int

    def cut(self, names: Iterable[str], effort: Callable[[str], int] = lambda name: 0) -> Cut:
        found, spent = nsmallest(self.limit + 1, (each for each in names if each > self.after)), 0
        for at, name in enumerate(found):
            if at == self.limit or (at and spent > _MOST_EFFORT):
                return Cut(found[:at], True)
            spent += effort(name)
        return Cut(found, False)

    def cut_numbers(self, ascending: list[int]) -> Cut:
        if self.after and not (self.after.isascii() and self.after.isdecimal()):
            raise invalid("after must be a number here; follow the last page's Link header")
        start = bisect_right(ascending, int(self.after or -1))
        return Cut(list(map(str, ascending[start : start + self.limit])), len(ascending) > start + self.limit)

    def reply(self, content: _T, cut: Cut) -> Response[_T]:
        if not cut.more:
            return Response(content)
        query = [each for each in self.request.query_params.multi_items() if each[0] != "after"]
        link = f"{quote(self.request.url.path)}?{urlencode([*query, ('after', cut.names[-1])])}"
        return Response(content, headers={"Link": f'<{link}>; rel="next"'})


def open_page(
    request: Request[Any, Any, Any],
    after: Annotated[str, Parameter(max_length=300, description="From the last page's `Link`.")] = "",
    limit: Annotated[int, Parameter(ge=1, le=10 * MOST_ON_A_PAGE)] = MOST_ON_A_PAGE,
) -> Page:
    return Page(request, after, limit)
