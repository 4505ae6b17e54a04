"""The entry point, which veRL loads in each of its processes.

It imports nothing more until veRL does, and its hooks pass every call on unchanged unless that
job's settings ask for folding. veRL's registries cannot serve: an engine registered there replaces
the stock one for every job, and the name of a registered trainer also selects the replay buffer.
"""

import functools
from collections.abc import Callable
from typing import Any

import verl
import wrapt

SETTING = "treefold.verl"

if not verl.__version__.startswith("0.9."):
    raise ImportError(
        f"treefold works with veRL 0.9, not {verl.__version__}. Run: pip install 'treefold[verl]'"
    )


def _is_on(model_config: Any) -> bool:
    names = getattr(model_config, "external_lib", None) or []
    return SETTING in ([names] if isinstance(names, str) else names)


def _new_engine(stock: Callable[..., Any], registry: Any, args: Any, keywords: Any) -> Any:
    def new(model_type: str, backend: str, *rest: Any, **configs: Any) -> Any:
        if model_type != "language_model" or not _is_on(configs.get("model_config")):
            return stock(model_type, backend, *rest, **configs)
        from treefold.trainers.verl._engine import new_engine

        return new_engine(registry.get_engine_cls(model_type, backend), *rest, **configs)

    return new(*args, **keywords)


def _balance_batch(
    stock: Callable[..., Any], trainer: Any, args: Any, keywords: Any, *, legacy: bool
) -> Any:
    if not _is_on(trainer.config.actor_rollout_ref.model):
        return stock(*args, **keywords)
    from treefold.trainers.verl import _order

    reorder = _order.reorder_legacy if legacy else _order.reorder
    return reorder(trainer, stock, *args, **keywords)


def _wrap_on_import(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    wrapt.register_post_import_hook(lambda m: wrapt.wrap_function_wrapper(m, name, wrapper), module)


_wrap_on_import("verl.workers.engine.base", "EngineRegistry.new", _new_engine)
_wrap_on_import(
    "verl.trainer.ppo.v1.trainer_base",
    "PPOTrainer._balance_batch",
    functools.partial(_balance_batch, legacy=False),
)
_wrap_on_import(
    "verl.trainer.ppo.ray_trainer",
    "RayPPOTrainer._balance_batch",
    functools.partial(_balance_batch, legacy=True),
)
