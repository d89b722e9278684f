"""How long replicas wait for one another, in seconds. Only progress depends on these."""

BEAT = 0.5
"""Between a replica's reports to the database."""
OUT_OF_TOUCH_AFTER = 2.0
"""If no replica reports for this long, the jobs' clocks start again, as after a restart."""
FROZEN_AFTER = 10.0
"""A replica that is this silent has its connections ended, which frees its locks."""
SITES_MOVED_AFTER = 45.0
"""The sites of a frozen replica have noticed by now, and moved. Until then, jobs' clocks wait."""
GONE_AFTER = 60.0
"""A replica that is this silent loses its leases on blobs, and the right to commit them."""
POLL = 1.0
"""Between looks for changes that came without a notification."""
SWEEP = 900.0
"""Between sweeps for which no fault has called."""
