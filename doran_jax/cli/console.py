"""What reaches the terminal, and how a failure ends."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from doran_jax.errors import UserError


@contextlib.contextmanager
def console() -> Iterator[None]:
    """Runs a command. An expected failure is one message and a non-zero exit."""
    _show_messages()
    _quiet_libraries()
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python would try to flush once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):  # XLA has no class for it.
            raise
        cause = str(error).partition("\n")[0]
        sys.exit(f"error: out of memory ({cause}). Try a lower --compute.rows, --batch-size or length.")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:  # Its streams may be closed by the time that a caller uses the library.
        logging.getLogger("doran_jax").handlers = []


class _Output(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Results are printed this way too, so a failed write must fail the command."""
        raise


def _show_messages() -> None:
    """Progress goes to standard output from one host; warnings go to standard error."""

    def from_leader(record: logging.LogRecord) -> bool:
        import jax

        return record.levelno < logging.WARNING and jax.process_index() == 0

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    progress, warnings = _Output(sys.stdout), logging.StreamHandler(sys.stderr)
    progress.addFilter(from_leader)
    warnings.setLevel(logging.WARNING)
    logger = logging.getLogger("doran_jax")
    logger.handlers, logger.propagate = [progress, warnings], False
    logger.setLevel(logging.INFO)


def _is_below_error(record: logging.LogRecord) -> bool:
    return record.levelno < logging.ERROR


def _quiet_libraries() -> None:
    """So that an expected failure is one message."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as that PyTorch is absent.
    for name in ("absl", "asyncio"):  # Through these, Orbax logs each error that it also raises. Warnings pass.
        logging.getLogger(name).addFilter(_is_below_error)

    def report(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":  # From each write still in flight when a save fails.
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report
