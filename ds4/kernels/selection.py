"""Chooses the ops for this machine."""

import logging

from ds4.kernels.ops import Ops
from ds4.settings import Settings

log = logging.getLogger(__name__)


def select_ops(settings: Settings) -> Ops:
    log.info("Kernels: stock MLX ops")
    return Ops()
