"""Streams that do nothing until someone must see the result: the latest that a real one may."""

from collections import deque
from dataclasses import dataclass, field


@dataclass(eq=False)
class Work:
    stream: "Stream"
    action: object
    #: The blocks, functions and graphs that must last until it is done.
    uses: frozenset = frozenset()
    #: Work on other streams that comes first.
    after: tuple = ()
    is_done: bool = False

    def finish(self):
        while not self.is_done:
            first = self.stream.pending[0]
            for other in first.after:
                other.finish()
            self.stream.pending.popleft()
            first.is_done = True
            first.action()


@dataclass(eq=False)
class Stream:
    device: int
    pending: deque = field(default_factory=deque)
    is_capturing: bool = False

    def add(self, action=lambda: None, uses=(), after=()):
        assert not self.is_capturing, "this work would go into the caller's graph"
        self.pending.append(Work(self, action, frozenset(uses), tuple(filter(None, after))))
        return self.pending[-1]

    def finish(self):
        assert not self.is_capturing, "a stream that is being captured cannot be waited for"
        if self.pending:
            self.pending[-1].finish()


@dataclass(eq=False)
class Event:
    device: int
    has_timing: bool
    #: What its last record waits for, and the device's clock when that was done.
    work: Work = None
    time: int = None


@dataclass(eq=False)
class Graph:
    """Also an executable one, which has its own copy of the nodes."""

    device: int
    #: A launch or an event by each node's handle, and the node before each.
    nodes: dict = field(default_factory=dict)
    before: dict = field(default_factory=dict)
    template: "Graph" = None
    last_launch: Work = None

    def in_order(self):
        """Only a chain will do, since each kernel may need the last one's results."""
        following = {self.before.get(node): node for node in self.nodes}
        assert len(following) == len(self.nodes), "two nodes may run at once"
        node = None
        while node := following.get(node):
            yield self.nodes[node]
