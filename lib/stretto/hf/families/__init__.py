"""The supported model families. Each declaration serves import and export alike."""

from stretto.hf.families import gemma, gpt, granite, llama, mistral, olmo, phi, qwen, smollm
from stretto.hf.families.family import Family

__all__ = ["FAMILIES", "Family"]

# A model trained from scratch is exported as the first of these that expresses it.
_ALL = (
    *(gpt.GPT2, gpt.GPTJ, gpt.NEOX, llama.LLAMA),
    *(mistral.MISTRAL, mistral.MINISTRAL, mistral.MINISTRAL3),
    *(qwen.QWEN2, qwen.QWEN3, qwen.QWEN3_5),
    *(gemma.GEMMA2, gemma.GEMMA3, gemma.GEMMA4, gemma.GEMMA4_UNIFIED),
    *(phi.PHI3, olmo.OLMO2, olmo.OLMO3, smollm.SMOLLM3, granite.GRANITE),
)
FAMILIES = {family.model_type: family for family in _ALL}
