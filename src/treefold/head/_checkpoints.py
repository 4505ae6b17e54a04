"""Keeps an error inside a checkpoint from spoiling the passes that follow it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.utils.checkpoint


@contextmanager
def closing_checkpoints() -> Iterator[None]:
    """Ends the non-reentrant checkpoints that an error leaves.

    Their hooks on saved tensors belong to a generator, which stays open for as long as the
    traceback holds its caller's frame. Until then they would capture every other graph too.
    """
    try:
        yield
    except BaseException as error:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_globals is vars(torch.utils.checkpoint):
                with suppress(RuntimeError):  # if it is still running
                    frame.clear()
        raise
