"""Small chat templates, each written to have the habits of one family's, and records to put through them."""

import functools

from tests.data.helpers import jsonl, rows_of, shown, small_tokenizer

SPECIALS = ("<|head|>", "<|body|>", "<|eot|>", "<|im|>", "<|call|>", "<|end|>")
OPEN_ANSWER = "{% if add_generation_prompt %}<|im|>assistant\n{% endif %}"

# SmolLM2: role and content, and nothing else. It has a system message of its own.
CHATML = (
    "{% if messages[0].role != 'system' %}<|im|>system\nBe kind.<|eot|>\n{% endif %}"
    "{% for m in messages %}<|im|>{{ m.role }}\n{{ m.content }}<|eot|>\n{% endfor %}" + OPEN_ANSWER
)
# Qwen2.5: arguments go through tojson, and a role that it does not know is skipped.
TOOLS = (
    "{% for tool in tools or [] %}{{ tool | tojson }};{% endfor %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "<|im|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]"
    "{% endfor %}"
    "<|eot|>\n{% endfor %}" + OPEN_ANSWER
)
# DeepSeek-V3: arguments are joined as strings, and calls are written only where the content is null.
STRING_ARGUMENTS = TOOLS.replace("call.function.arguments | tojson", "'' + call.function.arguments")
NULL_CONTENT = STRING_ARGUMENTS.replace("{{ m.content }}", "{{ m.content or '' }}").replace(
    "in m.tool_calls", "in m.tool_calls if m.content is none"
)
PRINTED_ARGUMENTS = TOOLS.replace("arguments | tojson", "arguments")
# Qwen3: reasoning comes from a field or from think tags, and only answers after the last question keep it.
REASONING = (
    "{% for tool in tools or [] %}{{ tool | tojson }};{% endfor %}"
    "{% set seen = namespace(question=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set seen.question = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|im|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% set tagged = m.reasoning_content is not defined and '</think>' in m.content %}"
    "{% set thought = m.content.split('</think>')[0].split('<think>')[-1] "
    "if tagged else m.reasoning_content %}"
    "{% if loop.index > seen.question %}<think>\n{{ thought | trim }}\n</think>\n\n{% endif %}"
    "{{ (m.content.split('</think>')[-1] if tagged else m.content).lstrip('\n') }}"
    "{% for call in m.tool_calls %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]"
    "{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}<|eot|>\n{% endfor %}" + OPEN_ANSWER
)
# DeepSeek-R1: every answer loses its reasoning, and the prompt opens it.
STRIPPING = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "<|body|>{{ m.content.split('</think>')[-1] }}{{ eos_token }}{% else %}<|head|>{{ m.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|body|><think>\n{% endif %}"
)
# gpt-oss: reasoning is the field `thinking`, only the first call is written, and the date is printed.
CHANNELS = (
    "{{ strftime_now('%Y-%m-%d') }}{% for tool in tools or [] %} {{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|im|>{{ m.role }}{% if m.role != 'assistant' %}<|body|>{{ m.content }}<|end|>"
    "{% else %}{% if m.thinking and loop.last %} analysis<|body|>"
    "{{ m.thinking }}<|end|><|im|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to={{ f.name }}<|body|>"
    "{{ f.arguments | tojson }}<|call|>{% else %} final<|body|>{{ m.content }}"
    "{{ '<|eot|>' if loop.last else '<|end|>' }}{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im|>assistant{% endif %}"
)
# Llama 3.1: content is trimmed, a call replaces it, and a tool's result is written as JSON.
CALL_OR_TEXT = (
    "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|body|>{% if 'tool_calls' in m %}"
    "{{ m.tool_calls[0].function | tojson }}{% elif m.role == 'tool' %}"
    "{{ m.content | tojson(ensure_ascii=true) }}{% else %}{{ m.content | trim }}{% endif %}"
    "<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>{% endif %}"
)
# Mistral v0.3: there is no generation prompt, and the tools stand before the last question.
MOVING_TOOLS = (
    "{% set last = messages | selectattr('role', 'equalto', 'user') | list | last %}{% for m in messages %}"
    "{% if m.role == 'user' %}{{ tools | tojson if tools and m == last }}<|head|>{{ m.content }}<|body|>"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
# Gemma 4: reasoning has tags of its own, which it writes only before a call. An empty pair turns it off.
OWN_TAGS = (
    "{{ bos_token }}{{ 'Think.' if enable_thinking }}{% for m in messages %}<|im|>{{ m.role }}\n"
    "{% if m.tool_calls and m.reasoning %}<|head|>{{ m.reasoning }}<|body|>{% endif %}"
    "{% for call in m.tool_calls %}<|call|>{{ call.function | tojson }}{% endfor %}{{ m.content }}<|eot|>"
    "{% endfor %}{% if add_generation_prompt %}<|im|>assistant\n"
    "{{ '<|head|><|body|>' if not enable_thinking }}{% endif %}"
)


@functools.cache
def tokenizer_with(template, specials=SPECIALS):
    return small_tokenizer(template, specials)


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def trained(tmp_path, template, *records, **keys):
    """The documents, with targets in ⟦brackets⟧. A list is a record's messages."""
    tokenizer = tokenizer_with(template)
    records = [{"messages": record} if isinstance(record, list) else record for record in records]
    return shown(rows_of(jsonl(tmp_path / "a.jsonl", records), tokenizer, seq_len=1024, **keys), tokenizer)
