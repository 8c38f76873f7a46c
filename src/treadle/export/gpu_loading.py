"""Native code that finds a GPU's driver, and puts a library's kernels and weights on the device."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.artifact import Artifact
from treadle.codegen.support.gpu import driver, layout
from treadle.codegen.support.gpu.layout import FUNCTIONS, Failure, Gpu, Queue, Site
from treadle.codegen.support.words import WORD, Routine, WordBuilder, eq, ne
from treadle.export import constants
from treadle.export.constants import WEIGHTS, Constants, address_of
from treadle.ir import expr as ex
from treadle.ir.abi import Context
from treadle.ir.index import Index
from treadle.targets import installed
from treadle.targets.drivers import APIS, MAX_DYNAMIC_SHARED

_RTLD_NOW = 2


class Card(enum.IntEnum):
    """A model on one GPU. It lasts as long as the handle, or a sequence that has memory there."""

    USERS = 0
    #: Why the GPU cannot be used, or 0; and the number in that message.
    OBJECTION = 1
    DETAIL = 2
    #: Whether `Gpu.DEVICE` can be made current, and the driver's handle for the device.
    IS_OPEN = 3
    DEVICE = 4
    WEIGHTS = 5
    #: A `Gpu`, and then the module of each kernel.
    GPU = 6


class Loading:
    def __init__(self, artifact: Artifact, texts: Constants) -> None:
        target = artifact.manifest.target
        assert target.gpu
        self._artifact, self._texts, self._vendor = artifact, texts, target.gpu.vendor
        self.api = APIS[self._vendor]
        self._numbers = {kernel.name: n for n, kernel in enumerate(artifact.kernels)}
        sites = [artifact.kernels[self._numbers[each.kernel]] for each in artifact.manifest.sites]
        self._gpu = layout.gpu_words(self.api, sites)
        self._modules = Card.GPU + len(self._gpu)
        self.open = Routine("library_open_gpu", self._open)
        self.release = Routine("library_release_gpu", self._release)
        self._load = Routine("library_load", self._load_all)
        self.routines = self.open, self.release, self._load

    @contextmanager
    def queue_on(self, b: WordBuilder, card: Index) -> Iterator[Index]:
        """For a few calls of the driver, on the default stream. Its failure can be read after."""
        queue = self._queue(b, card)
        with driver.current(b, queue):
            yield queue

    def failures(self, cause: str, remedy: str) -> int:
        """A table of the message for each of `FUNCTIONS`, whose number is the status."""
        texts = self._texts
        pieces = ((f"{cause}: {self.api.symbol(x)} gave the error ", remedy) for x in FUNCTIONS)
        return texts.words([texts.text(*each) for each in pieces])

    def _queue(self, b: WordBuilder, card: Index) -> Index:
        queue = b.local(int(Queue.WORDS))
        b.call("memset", queue, 0, Queue.WORDS * WORD)
        b.set(queue, Queue.GPU, card + Card.GPU * WORD)
        b.set(queue, Queue.STREAM, self.api.default_stream)
        return queue

    def _open(self, b: WordBuilder, number: Index) -> None:
        """Gives a `Card`, or 0 if the host has no memory for it."""
        texts, base = self._texts, address_of(b, constants.SYMBOL)
        card = b.result("calloc", self._modules + len(self._numbers), WORD)
        b.return_if(eq(card, 0))
        b.set(card, Card.USERS, 1)
        gpu = card + Card.GPU * WORD
        b.call("memmove", gpu, base + texts.words(self._gpu), len(self._gpu) * WORD)
        self._find_functions(b, card)
        queue, chip = self._queue(b, card), self._artifact.manifest.target.name
        remedy = f". The library needs a GPU that runs code for {chip}, with room for the weights."
        table = base + self.failures("the GPU cannot be used", remedy)

        def return_if_failed() -> None:
            with b.if_(ne(b.get(queue, Context.STOPPED), 0)):
                function = b.get(queue, Queue.FAILURE) - int(Failure.FIRST_FUNCTION)
                b.set(card, Card.OBJECTION, base + b.get(table, function))
                b.set(card, Card.DETAIL, b.get(queue, Queue.FAILED_WITH))
                b.return_(card)

        driver.call(b, queue, "Init", 0)
        return_if_failed()
        b.set(gpu, Gpu.DEVICE, number)
        if self.api.symbol("DevicePrimaryCtxRetain"):
            b.set(card, Card.DEVICE, device := driver.make(b, queue, "DeviceGet", number))
            return_if_failed()
            b.set(gpu, Gpu.DEVICE, driver.make(b, queue, "DevicePrimaryCtxRetain", device))
            return_if_failed()
        b.set(card, Card.IS_OPEN, 1)
        with driver.current(b, queue):
            self._load(b, card, queue)
        return_if_failed()
        b.return_(card)

    def _find_functions(self, b: WordBuilder, card: Index) -> None:
        texts, base = self._texts, address_of(b, constants.SYMBOL)

        def object_if_missing(address: Index, message: str) -> None:
            with b.if_(eq(address, 0)):
                b.set(card, Card.OBJECTION, base + texts.text(message))
                b.return_(card)

        names, library = installed.usual_libraries(self._vendor), b.variable(ex.as_expr(0))
        for name in names:
            with b.if_(eq(library, 0)):
                b.assign(library, b.result("dlopen", base + texts.text(name), _RTLD_NOW))
        maker = self.api.maker
        object_if_missing(
            b.word(library), f"{maker}'s driver, {names[0]}, cannot be loaded. Install it."
        )
        for field, name in enumerate(FUNCTIONS, Card.GPU + Gpu.FIRST_FUNCTION):
            if symbol := self.api.symbol(name):
                b.set(card, field, found := b.result("dlsym", library, base + texts.text(symbol)))
                if name not in layout.OPTIONAL:
                    object_if_missing(found, f"the GPU's driver lacks {symbol}. Update it.")

    def _load_all(self, b: WordBuilder, card: Index, queue: Index) -> None:
        texts, base, artifact = self._texts, address_of(b, constants.SYMBOL), self._artifact
        rows = [
            (texts.block(x.code), texts.text(x.name), x.dynamic_shared) for x in artifact.kernels
        ]
        kernels = base + texts.words([word for row in rows for word in row])
        functions = b.local(len(rows) + 1)
        with b.loop("kernel", len(rows)) as n:
            code, name, shared = (b.get(kernels, 3 * n + field) for field in range(3))
            module = driver.make(b, queue, "ModuleLoadData", base + code)
            b.set(card, self._modules + n, module)
            b.return_if(driver.is_stopped(b, queue))
            function = driver.make(b, queue, "ModuleGetFunction", module, base + name)
            b.return_if(driver.is_stopped(b, queue))
            b.set(functions, n, function)
            with b.if_(ex.both(ne(shared, 0), driver.has(b, queue, "FuncSetAttribute"))):
                driver.call(b, queue, "FuncSetAttribute", function, MAX_DYNAMIC_SHARED, shared)
        numbers = [self._numbers[site.kernel] for site in artifact.manifest.sites]
        listed = base + texts.words(numbers)
        with b.loop("site", len(numbers)) as n:
            field = Card.GPU + Gpu.FIRST_SITE + Site.FUNCTION + n * int(Site.WORDS)
            b.set(card, field, b.get(functions, b.get(listed, n)))
        size = artifact.weights.size
        b.set(card, Card.WEIGHTS, weights := driver.make(b, queue, "MemAlloc", max(size, 1)))
        if size:
            driver.enqueue(b, queue, "MemcpyHtoDAsync", weights, address_of(b, WEIGHTS), size)
            driver.wait(b, queue)

    def _release(self, b: WordBuilder, card: Index) -> None:
        b.return_if(eq(card, 0))
        b.return_if(ne(b.atomic("add", card, Card.USERS, -1), 1))
        with b.if_(ne(b.get(card, Card.IS_OPEN), 0)):
            with self.queue_on(b, card) as queue:
                driver.release(b, queue, "MemFree", card, Card.WEIGHTS)
                with b.loop("kernel", len(self._numbers)) as n:
                    driver.release(b, queue, "ModuleUnload", card, self._modules + n)
            if self.api.symbol("DevicePrimaryCtxRelease"):
                driver.call(b, queue, "DevicePrimaryCtxRelease", b.get(card, Card.DEVICE))
        b.call("free", card)
