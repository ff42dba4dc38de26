"""transformers, in a plain loop and in its Trainer. Trained weights and AdamW's state are fp32."""

from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.one_device import data
from benchmarks.one_device.cases import Case
from benchmarks.one_device.clock import Clock, Result
from stretto.data import load_tokenizer
from stretto.hf.config import write_config


def build(case: Case, frozen: bool, attention: str = "sdpa") -> Any:
    _, json = write_config(case.config)
    config = transformers.AutoConfig.for_model(**json, bos_token_id=None, eos_token_id=None, use_cache=False)
    dtype = torch.bfloat16 if frozen and case.gpu else torch.float32
    with torch.device(case.device):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention
        )


def loop(case: Case, folder: Path, compiled: bool = False, liger: bool = False, fp8: bool = False) -> Result:
    model = build(case, frozen=case.task != "training").train(case.task == "training")
    if liger:
        from transformers.integrations.liger import apply_liger_kernel

        apply_liger_kernel(model, None)
    if fp8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")
    forward = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    fused_loss = {"skip_logits": True} if liger else {}  # by itself, Liger does this only in training
    clock = Clock(case)
    for ids in data.batches(case).to(case.device):
        if case.task == "training":
            with torch.autocast(case.device, torch.bfloat16, enabled=case.gpu):
                loss = forward(input_ids=ids, labels=ids).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        else:
            with torch.no_grad():
                if case.task == "evaluation":
                    forward(input_ids=ids, labels=ids, **fused_loss)
                else:
                    forward(input_ids=ids, use_cache=True, logits_to_keep=1).logits.argmax(-1).tolist()
        clock.tick(ids.numel())
    return clock.result()


def trainer(
    case: Case, folder: Path, padding_free: bool = False, liger: bool = False, attention: str = "sdpa"
) -> Result:
    """Counts real tokens only. A step has as many of them as one of Stretto's, by accumulation if need be."""
    model = build(case, frozen=case.lora_rank > 0, attention=attention)
    if rank := case.lora_rank:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, lora)
    per_step, examples = data.chats_per_step(case), data.tokenized_chats(case)
    # 8 is the default. SDPA's work grows with the square of a flattened batch, so it keeps to that too.
    batch = 8 if attention == "sdpa" else per_step
    arguments = transformers.TrainingArguments(
        folder / "run",
        max_steps=case.warmup + case.steps,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=per_step // batch,
        train_sampling_strategy="sequential",  # shuffled already; this way each step's size is known
        bf16=case.gpu,
        use_cpu=not case.gpu,
        use_liger_kernel=liger,
        save_strategy="no",
        report_to="none",
    )
    clock = Clock(case)

    class Tick(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            clock.tick(sum(len(chat["input_ids"]) for chat in examples[clock.step * per_step :][:per_step]))

    load_tokenizer(None).save(folder / "tokenizer")
    collate = (
        transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=attention.startswith("flash"))
        if padding_free
        else transformers.DataCollatorForSeq2Seq(
            transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
        )
    )
    transformers.Trainer(model, arguments, collate, examples, callbacks=[Tick()]).train()
    return clock.result()
