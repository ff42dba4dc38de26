"""transformers, in a plain loop and in its Trainer. Trained weights and AdamW's state are fp32."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.one_device import data
from benchmarks.one_device.cases import Case
from benchmarks.one_device.clock import Clock, Result
from stretto.data import load_tokenizer

# By default, Liger's loss takes 512 tokens at a time here, and passes over the head's gradient for each lot.
LIGER_OPTIONS = {"chunk_mem_const": 16}


def _varlen(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **batch: Any
) -> tuple[Tensor, None]:
    """PyTorch's own build of FlashAttention-2 on a flattened batch, which needs no flash-attn."""
    q, k, v = (x.squeeze(0).transpose(0, 1).to(v.dtype).contiguous() for x in (q, k, v))
    bounds = (batch[key] for key in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    out: Any = varlen_attn(q, k, v, *bounds, scale=scaling, window_size=(-1, 0))
    return out.unsqueeze(0), None


# transformers builds no mask for a name that it does not know. Compiled, its "sdpa" gets a dense one,
# which rules out the causal kernels.
transformers.AttentionInterface.register("causal", sdpa_attention_forward)
transformers.AttentionInterface.register("varlen", _varlen)


def build(case: Case, frozen: bool, attention: str) -> Any:
    json = case.json
    if json.get("activation_function") == "gelu_new":
        json["activation_function"] = "gelu_pytorch_tanh"  # the same function, as one kernel
    if case.gpu:
        json["vocab_size"] += -json["vocab_size"] % 8  # the fast matrix kernels need aligned rows
    no_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    config = transformers.AutoConfig.for_model(**json, **no_tokens, use_cache=False)
    dtype = torch.bfloat16 if frozen and case.gpu else torch.float32
    with torch.device(case.device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention
        )
    model.loss_type = "ForCausalLM"  # GPT-2 has none, and the warning about that breaks a compiled graph
    return model


def _to_fp8(model: Any) -> None:
    """The layers that torchtitan converts: not the head, nor those too small to gain."""
    from torchao.float8 import _auto_filter_for_recipe, convert_to_float8_training

    convert_to_float8_training(model, module_filter_fn=_auto_filter_for_recipe("tensorwise", ["lm_head"]))


def loop(
    case: Case,
    folder: Path,
    compiled: bool = False,
    graphs: bool = False,
    liger: bool = False,
    fp8: bool = False,
    attention: str = "causal",
) -> Result:
    training = case.task == "training"
    model = build(case, frozen=not training, attention=attention).train(training)
    if liger:
        from transformers.integrations.liger import apply_liger_kernel

        apply_liger_kernel(model, None)
    if fp8:
        _to_fp8(model)
    # By itself, Liger skips the logits only in training.
    options = {**LIGER_OPTIONS, "skip_logits": True} if liger else {}

    def run(ids: Tensor) -> Any:
        """Returns no logits, which a compiled graph would have to keep and to take a gradient for."""
        if case.task == "prompt":
            out = model(input_ids=ids, use_cache=True, logits_to_keep=1)
            return out.logits.argmax(-1), out.past_key_values
        return model(input_ids=ids, labels=ids, **options).loss

    forward = torch.compile(run, mode="reduce-overhead" if graphs else None) if compiled else run
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    clock = Clock(case)
    for ids in data.batches(case).to(case.device):
        if graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if training:
            with torch.autocast(case.device, torch.bfloat16, enabled=case.gpu):
                loss = forward(ids)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        else:
            with torch.no_grad():
                if case.task == "evaluation":
                    forward(ids)
                else:
                    forward(ids)[0].tolist()
        clock.tick(ids.numel())
    return clock.result()


def trainer(
    case: Case,
    folder: Path,
    padding_free: bool = False,
    liger: bool = False,
    compiled: bool = False,
    attention: str = "sdpa",
) -> Result:
    """Counts real tokens only. A step has as many of them as one of Stretto's, by accumulation if need be."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length, so for each batch
    model = build(case, frozen=case.lora_rank > 0, attention=attention)
    if rank := case.lora_rank:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, lora)
    per_step, examples = data.chats_per_step(case), data.tokenized_chats(case)
    # 8 is the default. SDPA's work grows with the square of a flattened batch, so it keeps to that too.
    batch = 8 if attention == "sdpa" else per_step
    if case.gpu and not padding_free:
        batch = 4  # 8 are padded to as many as 22,000 tokens, which do not fit in 80 GB
    arguments = transformers.TrainingArguments(
        folder / "run",
        max_steps=case.warmup + case.steps,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=per_step // batch,
        train_sampling_strategy="sequential",  # shuffled already; this way each step's size is known
        bf16=case.gpu,
        use_cpu=not case.gpu,
        use_liger_kernel=liger,
        torch_compile=compiled,
        logging_nan_inf_filter=not padding_free,  # the default waits for the device after each pass
        save_strategy="no",
        report_to="none",
    )
    clock = Clock(case)

    class Tick(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            clock.tick(sum(len(chat["input_ids"]) for chat in examples[clock.step * per_step :][:per_step]))

    load_tokenizer(None).save(folder / "tokenizer")
    collator = (
        transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=attention == "varlen")
        if padding_free
        else transformers.DataCollatorForSeq2Seq(
            transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
        )
    )

    def collate(chats: list[dict[str, list[int]]]) -> dict[str, Any]:
        return {**collator(chats), **(LIGER_OPTIONS if liger else {})}

    transformers.Trainer(model, arguments, collate, examples, callbacks=[Tick()]).train()
    return clock.result()
