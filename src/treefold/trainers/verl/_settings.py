"""Reads a job's settings on the driver."""

import warnings
from typing import Any

from omegaconf import OmegaConf

from treefold.trainers.verl._plugin import SHARE_DROPOUT

# These take a mean, or choose tokens, over the rows that they are given at once.
_BATCH_LOSSES = ("clip_cov", "geo_mean", "kl_cov")
_DEFAULTS = {"keep_mini_batches": False, "share_dropout": True}


def read(config: Any) -> dict[str, bool]:
    """Those under `treefold`."""
    settings = _DEFAULTS | dict(config.get("treefold") or {})
    for name, value in settings.items():
        if name not in _DEFAULTS:
            raise ValueError(f"treefold.{name}: is no setting; there are {' and '.join(_DEFAULTS)}")
        if not isinstance(value, bool):
            raise ValueError(f"treefold.{name}: must be true or false, not {value!r}")
    return settings


def pass_on_to_engines(config: Any) -> None:
    if not read(config)["share_dropout"]:
        key = f"actor_rollout_ref.model.override_config.{SHARE_DROPOUT}"
        OmegaConf.update(config, key, False, force_add=True)


def warn_of_batching(config: Any, mini_batches: int) -> None:
    """Names the settings whose effect changes when rows are regrouped."""
    actor = config.actor_rollout_ref.actor
    mode = actor.policy_loss.loss_mode
    correction = OmegaConf.select(config, "algorithm.rollout_correction") or {}
    dependent = {
        f"actor.policy_loss.loss_mode={mode}": mode in _BATCH_LOSSES,
        "actor.loss_agg_mode=seq-mean-token-sum-norm without actor.loss_scale_factor": (
            actor.loss_agg_mode == "seq-mean-token-sum-norm" and actor.loss_scale_factor is None
        ),
        "rollout_is_batch_normalize with bypass_mode": (
            correction.get("bypass_mode") and correction.get("rollout_is_batch_normalize")
        ),
    }
    for name in filter(dependent.get, dependent):
        warnings.warn(
            f"{name} depends on which rows share a micro-batch, so treefold's loss will differ "
            "from stock veRL's",
            stacklevel=1,
        )
    if actor.shuffle and mini_batches > 1:
        warnings.warn(
            "treefold saves less with actor.shuffle=true, which scatters each group over the "
            "mini-batches",
            stacklevel=1,
        )
