"""OLMo 2 and 3."""

from dataclasses import replace

from stretto.hf.families.llama import ATTENTION_BIAS, LLAMA, POST_NORMS, QK_NORMS, llama_settings
from stretto.hf.rope import Rope, RopeByType
from stretto.hf.rules import AllButEvery, Always, Window

_NORMS = Always({"norms": "after"}, {"qk_norm": "whole"})

OLMO2 = replace(
    LLAMA,
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    settings=(*llama_settings(vocab=50304, positions=2048, ffn=11008, eps=1e-5), ATTENTION_BIAS),
    rules=(_NORMS, Rope()),
    modules=LLAMA.modules | POST_NORMS | QK_NORMS,
)

OLMO3 = replace(
    OLMO2,
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    rules=(_NORMS, Window(4096, AllButEvery(4)), RopeByType(5e5, 5e5)),
)
