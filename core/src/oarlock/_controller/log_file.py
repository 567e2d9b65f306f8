"""The controller's log, in the home. What plugins print, and any crash, goes there too."""

import logging
import os
from logging.handlers import RotatingFileHandler

from oarlock._host.home import Home

_MAX_BYTES = 1 << 20
_OLD_FILES = 3


class _LogFile(RotatingFileHandler):
    def doRollover(self) -> None:
        super().doRollover()
        self.capture_output()

    def capture_output(self) -> None:
        assert self.stream
        for fd in (1, 2):
            os.dup2(self.stream.fileno(), fd)

    def handleError(self, record: logging.LogRecord) -> None:
        pass  # a full disk must not end a worker


def open_log(home: Home) -> None:
    """Only the holder of the controller's lock may, since it rotates the file."""
    handler = _LogFile(
        home.controller_log,
        maxBytes=_MAX_BYTES,
        backupCount=_OLD_FILES,
        encoding="utf-8",
        errors="backslashreplace",
    )
    handler.capture_output()
    form = "%(asctime)s %(levelname)s %(name)s: %(message)s"
    logging.basicConfig(format=form, handlers=[handler], level=logging.INFO, force=True)
    logging.getLogger("oarlock").setLevel(logging.DEBUG)


def rotate_if_printed_full() -> None:
    """Printing fills the file without passing the handler."""
    if os.fstat(2).st_size > _MAX_BYTES:
        logging.getLogger(__name__).info("the log was rotated")
