"""The trainers besides GRPO's, and the other models inside a trainer, against TRL's own."""

import peft
import pytest
import torch
import transformers
import trl
import trl_datasets
from trl_datasets import both_watched, ideal_saving
from trl_runs import (
    LONG_PROMPTS,
    _config,
    assert_folds_alike,
    assert_same,
    both,
    distinct_tokens,
    prompts,
    tokenizer,
    train,
)

import treefold.trl

pytestmark = pytest.mark.usefixtures("on_each_device")

LORA = {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear")}


def count_embedded(model):
    """The tokens of each later call, but for those of the checks."""

    def count(_, args):
        if torch._dynamo.eval_frame._stance.stance != "force_eager":
            counts.append(args[0].numel())

    counts = []
    model.get_input_embeddings().register_forward_pre_hook(count)
    return counts


def assert_each_call_folds(name, model, folder, **options):
    stock, folded = both_watched(name, model, folder, **options)
    assert_same(stock, folded)
    assert folded.warnings == []
    assert folded.trained == folded.distinct_tokens() < 0.7 * stock.trained
    steps = folded.batches[:2], folded.batches[2:]
    return folded, list(map(ideal_saving, steps))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DPOTrainer", {}),
        ("DPOTrainer", {"arguments": LORA, "loss_type": ["ipo", "sft"]}),
        ("SFTTrainer", {"eval_strategy": "steps"}),
        ("SFTTrainer", {"padding_free": True, "max_length": None}),
        ("RewardTrainer", {}),
    ],
)
def test_a_trainer_folds_each_call_and_logs_the_saving(name, options, model, tmp_path):
    folded, savings = assert_each_call_folds(name, model, tmp_path, **options)
    assert folded.logged("treefold/saving") == pytest.approx(savings)
    if "eval_strategy" in options:
        assert min(folded.logged("eval_treefold/saving")) > 2


def test_kto(model, tmp_path):
    folded, _ = assert_each_call_folds("KTOTrainer", model, tmp_path)
    assert min(folded.logged("treefold/saving")) > 1.5


@pytest.mark.parametrize("precompute", [False, True])
def test_the_reference_model_folds(model, tmp_path, precompute):
    counts, runs = [], []
    for kind in trl.DPOTrainer, treefold.trl.DPOTrainer:
        reference = transformers.AutoModelForCausalLM.from_pretrained(model)
        counts.append(count_embedded(reference))
        options = {"arguments": {"ref_model": reference}, "precompute_ref_log_probs": precompute}
        runs.append(train(kind, model, tmp_path, create=trl_datasets.create, **options))
    # At first the two rewards of a pair are equal, but for rounding.
    assert_same(*runs, ignoring=["accuracies"] * precompute)
    assert 0 < sum(counts[1]) < 0.5 * sum(counts[0])


def test_distillation_folds_the_student_and_the_teacher(model, tmp_path):
    torch.manual_seed(1)
    teacher = transformers.AutoModelForCausalLM.from_config(_config("llama"))
    counts = count_embedded(teacher)
    options = {"arguments": {"teacher_model": teacher}, "max_completion_length": 4}
    folded, savings = assert_each_call_folds("DistillationTrainer", model, tmp_path, **options)
    assert counts[4:] == list(map(distinct_tokens, folded.batches))
    assert folded.logged("treefold/saving") == pytest.approx(savings)


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.0},
        {"beta": 0.1, "num_iterations": 2, "epsilon": 0.05, "steps_per_generation": 2},
        {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 8},
    ],
    ids=["plain", "off policy", "one piece"],
)
def test_rloo_defers_its_update(model, tmp_path, options):
    stock, folded = assert_folds_alike(
        model, tmp_path, name="RLOOTrainer", learning_rate=0.03, **options
    )
    assert folded.trained < 0.6 * stock.trained
    assert min(folded.logged("treefold/saving")) > 1.6


@pytest.mark.usefixtures("without_spot_check")
def test_rloo_trains_on_each_token_of_long_prompts_once(model, tmp_path):
    options = {"name": "RLOOTrainer", "learning_rate": 0.03, "data": prompts(6, 200)}
    _, folded = assert_folds_alike(model, tmp_path, **options, **LONG_PROMPTS)
    assert folded.trained == folded.distinct_tokens()


def test_prompts_are_prefilled_once_and_a_reward_model_folds(model, tmp_path):
    def setup(trainer):
        counts.append([count_embedded(m) for m in (trainer.model, *trainer.reward_funcs)])

    torch.manual_seed(1)
    auto = transformers.AutoModelForSequenceClassification
    judge, counts = auto.from_config(_config("llama", num_labels=1)).eval(), []
    judge.save_pretrained(tmp_path / "judge")
    words = tokenizer()
    arguments = {"reward_funcs": str(tmp_path / "judge"), "reward_processing_classes": words}
    _, folded = assert_folds_alike(
        model, tmp_path, setup=setup, arguments=arguments | {"rollout_func": None}
    )
    (stock_policy, stock_judge), (policy, judge) = counts
    assert 4 * policy[0] == stock_policy[0]
    assert sum(judge) < 0.6 * sum(stock_judge)
    for own in folded.trainer.model, *folded.trainer.reward_funcs:
        assert "forward" not in vars(own.base_model)


def test_a_reward_model_that_does_not_fold_is_no_error(model, tmp_path):
    config = transformers.BertConfig(
        hidden_size=24, num_hidden_layers=1, num_labels=1, initializer_range=0.5
    )
    judge = transformers.BertForSequenceClassification(config).eval()
    arguments = {"reward_funcs": judge, "reward_processing_classes": tokenizer()}
    stock, folded = both(model, tmp_path, arguments=arguments)
    assert_same(stock, folded)
    [warning] = folded.warnings
    assert warning.startswith("treefold leaves BertForSequenceClassification unfolded")


def test_an_experimental_variant_takes_a_trainer_as_a_second_base(model, tmp_path):
    gmpo = pytest.importorskip("trl.experimental.gmpo")

    class Folded(gmpo.GMPOTrainer, treefold.trl.GRPOTrainer):
        pass

    stock, folded = (train(kind, model, tmp_path) for kind in (gmpo.GMPOTrainer, Folded))
    assert_same(stock, folded)
    assert folded.warnings == []
    assert folded.trained == folded.distinct_tokens()
