"""A limit on bytes a second. Pure: time is an argument."""


class RateLimit:
    def __init__(self, rate: int, slack_seconds: float) -> None:
        """A `rate` of 0 is no limit. Whoever waits for it wakes late, and `slack_seconds` of that are made up."""
        self.rate, self._slack_seconds = rate, slack_seconds
        self.free_at = 0.0

    def spend(self, size: int, now: float) -> None:
        if self.rate:
            self.free_at = max(self.free_at, now - self._slack_seconds) + size / self.rate
