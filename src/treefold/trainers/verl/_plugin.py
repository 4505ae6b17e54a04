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
SHARE_DROPOUT = "treefold_share_dropout"  # in the model's override_config, which engines get

# By class, from before veRL replaces them. Its own for Qwen2-VL and Qwen2.5-VL call flash attention
# directly, and take nothing but positions with four axes.
STOCK_FORWARDS: dict[type, Any] = {}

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


def _new_trainer(stock: Callable[..., Any], trainer: Any, args: Any, keywords: Any) -> Any:
    config = args[0] if args else keywords["config"]
    if _is_on(config.actor_rollout_ref.model):
        from treefold.trainers.verl import _settings

        _settings.pass_on_to_engines(config)
    return stock(*args, **keywords)


def _keep_forwards(prefix: str, home: Any) -> None:
    for name in "Attention", "Model", "ForConditionalGeneration":
        kind = getattr(home, prefix + name)
        STOCK_FORWARDS[kind] = kind.forward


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
_wrap_on_import("verl.trainer.ppo.v1.trainer_base", "PPOTrainer.__init__", _new_trainer)
_wrap_on_import("verl.trainer.ppo.ray_trainer", "RayPPOTrainer.__init__", _new_trainer)
for _family, _prefix in ("qwen2_vl", "Qwen2VL"), ("qwen2_5_vl", "Qwen2_5_VL"):
    wrapt.register_post_import_hook(
        functools.partial(_keep_forwards, _prefix),
        f"transformers.models.{_family}.modeling_{_family}",
    )
