"""Whether the daemon's loops make progress. It is asked on the event loop, which proves that one.

The broker is left out on purpose: a restart cannot repair the network. So are loads, which run in
workers under deadlines of their own.
"""

from modeldrop.device.daemon import Daemon


class Watchdog:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._progress: dict[str, tuple[int, float]] = {}
        """By model: how many jobs it had answered when it last owed none or gave one, and when."""

    def stall(self, now: float) -> str | None:
        """What is stuck, if anything."""
        daemon, config = self._daemon, self._daemon.host.config
        timeout_s = config.limits.load_timeout_s
        # This loop passes through the threads that also do all work on the disk.
        if now - daemon.presence.turned > config.health_interval_s + timeout_s:
            return f"the health loop has not turned for {now - daemon.presence.turned:.0f} s"
        congested = any(session.congested for session in daemon.intake.sessions)
        for model, controller in daemon.controllers.items():
            route = controller.service.route
            can_work = route.pool and route.pool.workers and not (route.held or congested)
            answered, since = self._progress.get(model, (-1, now))
            if answered != route.jobs or not (route.unanswered and can_work):
                self._progress[model] = route.jobs, now
            # A job that kills its worker is tried once more.
            elif now - since > 2 * route.timeout_s + timeout_s:
                return f"{model} has jobs and workers, and no answer for {now - since:.0f} s"
        return None
