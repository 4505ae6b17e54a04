"""What keeps TRL's trainer from folding. Each function returns a cause that names it, or None."""

import warnings
from collections.abc import Mapping
from typing import Any

import trl
from packaging.version import Version

from treefold.models import TOKEN_TYPES, Job, Model, Obstacle, find_obstacle
from treefold.trainers.trl._rows import IMAGE_COUNTS, IMAGE_INPUTS, MicroBatch

_OLDEST, _NEWEST = (1, 10), (1, 20)
# The trainer sets these on the model itself.
_CURES = {
    "call model.eval()": "use disable_dropout=True, which reaches Dropout layers",
    "set output_router_logits=False": "set router_aux_loss_coef=0",
}


def check_version() -> None:
    release = Version(trl.__version__).release[:2]
    tested = "treefold is tested with TRL {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
    if release < _OLDEST:
        raise ImportError(f"{tested}, not {trl.__version__}. Run: pip install 'treefold[trl]'")
    if release > _NEWEST:
        warnings.warn(f"{tested}, not {trl.__version__}", stacklevel=2)


def in_setup(trainer: Any) -> str | None:
    accelerator, args = trainer.accelerator, trainer.args
    parallelism = accelerator.parallelism_config
    causes = {
        "DeepSpeed is not supported; DDP and FSDP2 are": trainer.is_deepspeed_enabled,
        "FSDP1 is not supported; set fsdp_version to 2": (
            trainer.is_fsdp_enabled and not accelerator.is_fsdp2
        ),
        "parallelism_config asks for tensor, context or sequence parallelism": (
            parallelism is not None and parallelism.non_data_parallel_size > 1
        ),
        "DataParallel is not supported; launch one process a GPU": args.n_gpu > 1,
        "ddp_static_graph needs the same passes in every step": (
            args.ddp_static_graph and accelerator.num_processes > 1
        ),
        "optim is LOMO or AdaLomo, which updates the weights in every backward pass": (
            args.optim in ("lomo", "adalomo")
        ),
        "use_liger_kernel replaces the loss in this version of TRL; turn it off, or upgrade": (
            args.use_liger_kernel and hasattr(trainer, "compute_liger_loss")
        ),
    }
    return next((cause for cause, found in causes.items() if found), None)


def in_model(model: Model, share_dropout: bool) -> str | None:
    return _worded(model, find_obstacle(model, share_dropout))


def in_job(model: Model, job: Job | Obstacle) -> str | None:
    return _worded(model, job if isinstance(job, Obstacle) else None)


def in_batch(batch: MicroBatch) -> str | None:
    return in_inputs({"sampling_mask": batch.get("sampling_mask")})


def in_inputs(others: Mapping[str, Any]) -> str | None:
    """Rows with the same ids may differ in whatever else the model gets."""
    known = {*IMAGE_INPUTS, *IMAGE_COUNTS, *TOKEN_TYPES}
    given = sorted(name for name in others.keys() - known if others[name] is not None)
    if "sampling_mask" in given:
        return (
            "with top_p, top_k or min_p, vllm_importance_sampling_correction scores each row over "
            "candidates of its own"
        )
    return f"a batch has other inputs than text and images ({', '.join(given)})" if given else None


def _worded(model: Model, obstacle: Obstacle | None) -> str | None:
    if obstacle is None:
        return None
    text = str(obstacle)
    for cure, in_trl in _CURES.items():
        text = text.replace(cure, in_trl)
    return f"{model.name} cannot be folded: {text}"
