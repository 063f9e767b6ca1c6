"""Who holds which page of the KV cache. Texts that begin alike hold the same pages. Nothing here knows a tensor."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

PAGE_SIZE = 16

_Content = tuple[int, tuple[int, ...]]
"""The name of all that comes before a page, and its own tokens."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(slots=True)
class Lease:
    """One text's pages, in order."""

    pages: list[int] = field(default_factory=list)
    listed: int = 0
    """How many of them other texts can find."""
    prefix: int = 0
    """The name of the tokens in those."""


class PagePool:
    """Pages are found by their tokens and not by a hash of them, so two texts never share a page by accident."""

    def __init__(self, pages: int) -> None:
        self._free = list(range(pages - 1, -1, -1))
        self._holders = [0] * pages
        self._idle: OrderedDict[int, None] = OrderedDict()  # listed, but held by nobody; the longest idle first
        self._listed: dict[_Content, tuple[int, int]] = {}  # a page, and the name of the prefix that it ends
        self._contents: dict[int, _Content] = {}
        # A name is never used again, so the pages after one that was given away cannot be found through its next owner.
        self._names = count(1)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def lease(self, text: Sequence[int], most: int) -> Lease:
        """With the listed pages that hold the start of `text`, up to `most` tokens of it."""
        lease = Lease()
        while (lease.listed + 1) * PAGE_SIZE <= most and (found := self._listed.get(_next_content(lease, text))):
            page, lease.prefix = found
            self._idle.pop(page, None)
            self._holders[page] += 1
            lease.pages.append(page)
            lease.listed += 1
        return lease

    def grow(self, lease: Lease, pages: int) -> None:
        """Adds that many, which have to be available."""
        for _ in range(pages):
            if self._free:
                page = self._free.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                del self._listed[self._contents.pop(page)]
            self._holders[page] = 1
            lease.pages.append(page)

    def list_pages(self, lease: Lease, text: Sequence[int], cached: int) -> None:
        """Lets later texts share the full pages among the first `cached` tokens."""
        while (lease.listed + 1) * PAGE_SIZE <= cached:
            content, page = _next_content(lease, text), lease.pages[lease.listed]
            if content not in self._listed:
                self._listed[content], self._contents[page] = (page, next(self._names)), content
            lease.prefix = self._listed[content][1]
            lease.listed += 1

    def release(self, lease: Lease) -> None:
        """From the last page back, so that a prefix outlasts what follows it."""
        while lease.pages:
            page = lease.pages.pop()
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._contents:
                self._idle[page] = None
            else:
                self._free.append(page)


def _next_content(lease: Lease, text: Sequence[int]) -> _Content:
    start = lease.listed * PAGE_SIZE
    return lease.prefix, tuple(text[start : start + PAGE_SIZE])
