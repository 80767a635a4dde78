"""Progress and notices. They go to the ``lumen_id`` logger, which the commands print to stderr."""

import logging

log = logging.getLogger("lumen_id")
