"""The real trainers, with their default settings, on a tiny model."""

import pytest
import torch
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    DataCollatorForSeq2Seq,
    PreTrainedTokenizerFast,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import hotlap
from tests.models import DEVICE, calls, logits_of, prompts, reasons, tiny, winners

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

TEXTS = [" ".join(f"w{3 + (7 * row + column) % 90}" for column in range(3 + row % 4)) for row in range(16)]
BACKEND = "fused" if DEVICE == "cuda" else "eager"


@pytest.fixture(autouse=True)
def _fresh_accelerator(monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # TRL reports each trainer.
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, 101))]
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", bos_token="<s>", eos_token="</s>", padding_side="left"
    )


def usual(folder):
    return {"output_dir": folder, "use_cpu": DEVICE == "cpu", "report_to": [], "save_strategy": "no"}


def grpo(model, folder, steps, **options):
    def reward(completions, **_):
        return [float(text.count("w1")) for text in completions]

    arguments = trl.GRPOConfig(**usual(folder), max_steps=steps, max_completion_length=6, **options)
    data = datasets.Dataset.from_dict({"prompt": TEXTS})
    torch.manual_seed(0)
    trainer = trl.GRPOTrainer(
        model, reward, arguments, data, processing_class=tokenizer(), peft_config=LoraConfig(task_type="CAUSAL_LM")
    )
    trainer.train()
    return trainer.model


@pytest.mark.parametrize("options", [{}, {"use_transformers_continuous_batching": True}], ids=["generate", "batch"])
def test_every_rollout_of_grpo_is_fast(tmp_path, options):
    model = hotlap.tune(tiny(), strategy=BACKEND)
    grpo(model, tmp_path, 3, **options)
    assert calls(model) == (3, 0), reasons(model)


@pytest.mark.parametrize("backend", ["eager", "fused"])
def test_grpo_ends_with_the_weights_of_an_untuned_run(tmp_path, backend):
    model = hotlap.tune(tiny(num_hidden_layers=1), strategy=backend)
    options = {"bf16": False, "learning_rate": 0.01, "per_device_train_batch_size": 4, "num_generations": 4}
    got, want = (grpo(one, tmp_path, 5, **options).state_dict() for one in (model, tiny(num_hidden_layers=1)))
    assert (calls(model), winners(model)[1]) == ((5, 0), backend), reasons(model)
    assert any(weight.abs().max() > 0.01 for name, weight in want.items() if "lora_B" in name)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [None, LoraConfig(task_type="CAUSAL_LM")], ids=["whole", "lora"])
@pytest.mark.parametrize("tune_first", [True, False])
def test_generation_after_sft_is_fast(tmp_path, tune_first, lora):
    model = hotlap.tune(tiny(), strategy=BACKEND) if tune_first else tiny()
    arguments = trl.SFTConfig(**usual(tmp_path), max_steps=2, learning_rate=0.01)
    data = datasets.Dataset.from_dict({"text": TEXTS})
    trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer(), peft_config=lora)
    trainer.train()
    model = trainer.model if tune_first else hotlap.tune(trainer.model, strategy=BACKEND)
    got = logits_of(model, **prompts(4, 6))
    assert calls(model) == (1, 0), reasons(model)
    plain = trainer.accelerator.unwrap_model(hotlap.untune(model), keep_fp32_wrapper=False).eval()
    torch.testing.assert_close(got, logits_of(plain, **prompts(4, 6)), rtol=1e-4, atol=1e-4)


def examples():
    return [{"input_ids": ids, "labels": ids} for ids in tokenizer()(TEXTS)["input_ids"]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_callback_generates_fast_in_mixed_precision(tmp_path, dtype):
    class Sample(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            assert model.training and model.generate(**prompts(4), max_new_tokens=3, min_new_tokens=3).shape == (1, 7)

    model = hotlap.tune(tiny(dtype=dtype), strategy=BACKEND)
    arguments = TrainingArguments(**usual(tmp_path), max_steps=3, bf16=True, gradient_checkpointing=True)
    Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer()), examples(), callbacks=[Sample()]).train()
    assert calls(model) == (3, 0), reasons(model)


def test_seq2seq_trainer_predicts_stocks_tokens(tmp_path):
    def predicted(model):
        arguments = Seq2SeqTrainingArguments(**usual(tmp_path), predict_with_generate=True, generation_max_length=12)
        return Seq2SeqTrainer(model, arguments, DataCollatorForSeq2Seq(tokenizer())).predict(examples()).predictions

    model = hotlap.tune(tiny(), strategy=BACKEND)
    assert (predicted(model) == predicted(tiny())).all() and calls(model) == (2, 0), reasons(model)


def test_lm_eval_generates_stocks_text():
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    def answers(model):
        options = {"until": ["w5"], "max_gen_toks": 8}
        requests = [Instance("generate_until", {}, (text, options), index) for index, text in enumerate(TEXTS)]
        return huggingface.HFLM(model, tokenizer=tokenizer(), batch_size=8).generate_until(requests)

    model = hotlap.tune(tiny(), strategy=BACKEND)
    assert answers(model) == answers(tiny()) and calls(model) == (2, 0), reasons(model)
