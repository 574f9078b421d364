"""Whether the daemon's loops make progress. Being asked at all proves that the event loop runs.

The broker is left out on purpose: a restart cannot repair the network. So are loads, which run in
workers under deadlines of their own.
"""

from modeldrop.device.daemon import Daemon


class Watchdog:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._progress: dict[str, tuple[int, float]] = {}
        """By model: its count of answers, and when it last gave one or had none to give."""

    def stall(self, now: float) -> str | None:
        """What is stuck, if anything."""
        daemon, config = self._daemon, self._daemon.host.config
        timeout_s = config.limits.load_timeout_s
        # This loop passes through the threads that also do all work on the disk.
        if now - daemon.presence.last_check > config.health_interval_s + timeout_s:
            return f"the health loop has not turned for {now - daemon.presence.last_check:.0f} s"
        congested = any(session.congested for session in daemon.intake.sessions)
        for model, snapshot in daemon.snapshots().items():
            jobs, due_s = snapshot.health.jobs, snapshot.answer_due_s
            answered, since = self._progress.get(model, (-1, now))
            if answered != jobs or due_s is None or congested:
                self._progress[model] = jobs, now
            # A job that kills its worker is tried once more.
            elif now - since > 2 * due_s + timeout_s:
                return f"{model} has jobs and workers, and no answer for {now - since:.0f} s"
        return None
