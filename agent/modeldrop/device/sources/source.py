"""One source: running its reader, asking it for what the models can take, and its health."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from modeldrop.aio import Backoff
from modeldrop.config.loading import read_secret
from modeldrop.config.settings import Stream
from modeldrop.config.sources import Address
from modeldrop.device.jobs.queue import JobQueue
from modeldrop.device.jobs.stream_output import StreamOutput
from modeldrop.device.resources import ResourceBudget
from modeldrop.device.sources import process
from modeldrop.device.sources.feed import Feed
from modeldrop.device.sources.listener import Listener
from modeldrop.protocol.errors import Code, ModeldropError, Rejected, Unavailable
from modeldrop.protocol.status import Problem, SourceHealth
from modeldrop.protocol.text import printable
from modeldrop.reader.messages import Alive, Kind, Opened, Picture, Sound, Want
from modeldrop.worker.ipc import Failure

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LAST_RETRY_S = 0.5, 30.0
_LOGIN_RETRY_S = 30.0
"""Cameras lock an account after a few failed logins in a short time."""
_STEADY_S = 10.0
_RATE_WINDOW_S = 10.0
_UNDECODABLE_TIMEOUTS = 3
"""A first frame waits for a keyframe, and some cameras send few."""


class Source:
    """It owns the reader, and the counts since the daemon's start."""

    def __init__(
        self,
        streams: Sequence[Stream],
        host: ResourceBudget,
        queues: Mapping[str, JobQueue],
        output: StreamOutput,
        on_change: Callable[[], None],
    ) -> None:
        self._address, self._host = Address.parse(streams[0].source or ""), host
        self._queues, self._on_change = queues, on_change
        self._password_file = next(filter(None, (stream.password_file for stream in streams)), None)
        self._feeds: dict[Feed, Listener] = {}
        for stream in streams:
            reply_to = output.reply_to(stream, stream.name or "", stream.name)
            feed = Feed(
                stream, host.config.for_model(stream.model), queues, reply_to, self._on_answer
            )
            self._feeds[feed] = Listener(feed)
        self.names = tuple(dict.fromkeys(feed.name for feed in self._feeds))
        self._title = f"source {', '.join(self.names)} ({self._address.shown})"
        self._reader: process.Reader | None = None
        self._opened: Opened | None = None
        self._failure: ModeldropError | None = None
        self._asked: tuple[Want, float] | None = None
        """The picture that is asked for, and when it was asked."""
        self._is_listening = self._is_waking = False
        self._known_problems: list[Problem] = []
        self._frames = self._used = self._restarts = 0
        self._counts: deque[tuple[float, int]] = deque()
        self._picture: Picture | None = None
        self._age_s: float | None = None
        self._refusals: dict[Feed, str] = {}
        """Why a model has taken nothing since its last result."""

    async def run(self) -> None:
        """Until cancelled."""
        backoff, limits = Backoff(_FIRST_RETRY_S, _LAST_RETRY_S), self._host.config.limits
        models = ", ".join(feed.stream.model for feed in self._feeds)
        log.info("%s feeds %s", self._title, models)
        while True:
            began = time.monotonic()
            try:
                address = self._address
                if self._password_file:
                    address = address.with_password(
                        read_secret(self._password_file, "the password")
                    )
                async with process.started(address, limits, self._host.secrets) as reader:
                    await self._follow(reader)
            except ModeldropError as error:
                if not self._failure and time.monotonic() - began > _STEADY_S:
                    backoff.reset()
                self._failure, self._restarts = error, self._restarts + 1
                self._report_problems()
                is_login = error.code == Code.NOT_PERMITTED
            await asyncio.sleep(backoff.next_s(_LOGIN_RETRY_S if is_login else 0.0))

    def wake(self) -> None:
        """Call it when a model may be ready for more. It acts once the caller has returned."""
        if not self._is_waking:
            self._is_waking = True
            asyncio.get_running_loop().call_soon(self._ask)

    def problems(self) -> list[Problem]:
        errors = [self._failure, *(self._mismatch(feed) for feed in self._feeds)]
        return [Problem(code=e.code, detail=f"{self._title}: {e}") for e in errors if e]

    def health(self) -> SourceHealth:
        counts, picture, listeners = self._counts, self._picture, self._feeds.values()
        span_s = counts[-1][0] - counts[0][0] if counts else 0.0
        return SourceHealth(
            connected=self._opened is not None,
            fps=round((counts[-1][1] - counts[0][1]) / span_s, 2) if span_s else 0.0,
            frames=max(self._frames, self._used),
            skipped=max(self._frames - self._used, 0),
            age_ms=None if self._age_s is None else round(1000 * self._age_s, 1),
            width=picture.width if picture else None,
            height=picture.height if picture else None,
            restarts=self._restarts,
            gaps=max(listener.gaps for listener in listeners),
            lost_s=round(max(listener.lost_s for listener in listeners), 3),
        )

    async def _follow(self, reader: process.Reader) -> None:
        self._reader = reader
        try:
            while True:
                self._on_message(*await reader.receive())
                self._ask()
                # Reading does not yield while data waits, and jobs must be served meanwhile.
                await asyncio.sleep(0)
        finally:
            self._reader = self._opened = self._asked = self._age_s = None
            self._is_listening = False
            self._counts.clear()
            for listener in self._feeds.values():
                listener.source_lost()

    def _on_message(self, message: process.Message, body: bytes) -> None:
        match message:
            case Opened():
                self._opened = message
            case Alive(frames) if self._opened:
                self._count(max(frames, 0))
            case Picture():
                self._asked, self._picture, self._failure = None, message, None
                self._used += self._distribute(message, body)
            case Sound():
                for listener in self._feeds.values():
                    listener.add(message, body)

    def _count(self, frames: int) -> None:
        now, counts = time.monotonic(), self._counts
        self._frames += frames
        counts.append((now, self._frames))
        while len(counts) > 2 and now - counts[0][0] > _RATE_WINDOW_S:
            counts.popleft()
        limit_s = _UNDECODABLE_TIMEOUTS * self._host.config.limits.source_timeout_s
        if not self._asked or (self._opened and self._opened.is_folder):
            self._failure = None
        elif now - max(self._asked[0].at, self._asked[1]) > limit_s:
            why = f"nothing that it has sent for {limit_s:g} s can be decoded"
            raise Unavailable(Code.BAD_INPUT, why)
        self._report_problems()

    def _distribute(self, picture: Picture, payload: bytes) -> bool:
        """Whether any model got it."""
        now = time.monotonic()
        feeds = [feed for feed in self._picture_feeds() if feed.least_side <= picture.least_side]
        due = [feed for feed in feeds if picture.name or feed.next_picture_at() <= now]
        return sum(feed.submit_picture(picture, payload) for feed in due) > 0

    def _picture_feeds(self) -> list[Feed]:
        """A camera's frame would grow old while a model loads, but a folder's files wait for it."""
        waits = bool(self._opened and self._opened.is_folder)
        return [feed for feed in self._feeds if feed.takes_pictures or (waits and feed.is_loading)]

    def _ask(self) -> None:
        self._is_waking = False
        if not (self._reader and self._opened):
            return
        for listener in self._feeds.values():
            listener.submit()
        if self._is_listening != any(each.is_listening for each in self._feeds.values()):
            self._is_listening = not self._is_listening
            self._reader.send(Kind.LISTEN, self._is_listening)
        feeds = self._picture_feeds()
        times = [feed.next_picture_at() for feed in feeds]
        # Each picture in a folder goes to every model, so it waits for the slowest.
        at = (max if self._opened.is_folder else min)(times, default=math.inf)
        if self._opened.has_pictures and at < (self._asked[0].at if self._asked else math.inf):
            self._asked = Want(at, max(feed.least_side for feed in feeds)), time.monotonic()
            self._reader.send(Kind.WANT, self._asked[0])

    def _on_answer(self, feed: Feed, arrived: float, failure: Failure | None) -> None:
        if failure is None:
            self._age_s = max(time.monotonic() - arrived, 0.0)
            self._refusals.pop(feed, None)
        else:
            self._feeds[feed].job_failed()
            # A bad file in a folder says nothing about the next one.
            is_live = self._opened and not self._opened.is_folder
            if is_live and failure.code in (Code.BAD_INPUT, Code.TOO_LARGE):
                self._refusals.setdefault(feed, printable(failure.error[:300]))
        self.wake()

    def _mismatch(self, feed: Feed) -> Rejected | None:
        opened, model = self._opened, feed.stream.model
        if opened and not feed.is_deployed:
            return Rejected(Code.UNKNOWN_MODEL, f"it waits for {model}, which is not served here")
        if not (opened and feed.pool):
            return None
        if feed.takes_pictures and not opened.has_pictures:
            why = f"it has only sound, and the recipe of {model} has no [sound]"
        elif not (feed.takes_pictures or opened.has_sound):
            why = f"it has no sound, which {model} takes"
        elif feed in self._refusals:
            why = f"{model} refuses what it gives: {self._refusals[feed]}"
        else:
            return self._feeds[feed].problem
        return Rejected(Code.BAD_CONFIG, why)

    def _report_problems(self) -> None:
        if (problems := self.problems()) == self._known_problems:
            return
        for problem in problems:
            if problem not in self._known_problems:
                log.warning("%s", problem.detail, extra={"code": problem.code})
        if not problems:
            log.info("%s works again", self._title)
        self._known_problems = problems
        self._on_change()
