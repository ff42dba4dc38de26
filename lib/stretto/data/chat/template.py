"""Runs a tokenizer's chat template as transformers does, but faster, and on a date of the caller's choice."""

import datetime
from functools import cached_property
from typing import Any

from stretto.data.records.messages import Message
from stretto.data.records.tools import Tool
from stretto.errors import StrettoError

DICT_ATTRIBUTES = frozenset(dir(dict))
STRING_METHODS = frozenset(["startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"])
PLAIN_TYPES = (bool, int, str, type(None))


class Renderer:
    def __init__(self, tokenizer: Any, today: datetime.date) -> None:
        """`tokenizer` is one of transformers' that has a template."""
        self.tokenizer = tokenizer
        self.today = today
        self.dated = False  # whether the template has asked for the date
        self._compiled: dict[bool, tuple[Any, dict[str, Any]]] = {}  # some have another template for tools

    def render(
        self,
        messages: list[Message],
        tools: list[Tool] | None,
        prompt: bool = False,
        thinking: bool = False,
        variables: dict[str, Any] | None = None,
    ) -> str:
        """With `prompt`, an answer is opened at the end. `thinking` turns on a model's optional reasoning."""
        try:
            template, constants = self._compiled.get(tools is not None) or self._compile(tools)
            known = constants | variables if variables else constants
            variables = {**known, "messages": messages, "tools": tools, "add_generation_prompt": prompt}
            if thinking:
                variables |= {"enable_thinking": True, "thinking": True}
            return "".join(template.root_render_func(template.new_context(variables, shared=True)))
        except Exception as error:  # a template is a program, and may raise anything
            raise StrettoError(
                f"The tokenizer's chat template failed: {error}\nChange the conversation to suit it, or set "
                "data.chat_template to another template (a file, or a model's hub id)."
            ) from None

    @cached_property
    def sought(self) -> frozenset[str]:
        """The texts that the template may look for in a message, such as a switch for its reasoning."""
        from jinja2 import nodes

        source = self.tokenizer.get_chat_template()
        tree = _sandbox(source).parse(source)
        found = [test.expr for test in tree.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")]
        for call in tree.find_all(nodes.Call):
            if isinstance(call.node, nodes.Getattr) and call.node.attr != "get":
                found += call.args
        values = (node.value for node in found if isinstance(node, nodes.Const))
        return frozenset(value for value in values if isinstance(value, str) and value.strip())

    def _compile(self, tools: list[Tool] | None) -> tuple[Any, dict[str, Any]]:
        source = self.tokenizer.get_chat_template(tools=tools)
        environment = _sandbox(source)
        _shorten_lookups(environment)
        template = environment.from_string(source)
        constants = {**template.globals, **self.tokenizer.special_tokens_map}
        constants |= {"documents": None, "strftime_now": self._strftime_now}
        template.globals = {}  # they are among the constants, and each context would copy them
        self._compiled[tools is not None] = template, constants
        return template, constants

    def _strftime_now(self, form: str) -> str:
        self.dated = True
        return self.today.strftime(form)


def _sandbox(source: str) -> Any:
    # This private function is the only way to transformers' sandbox. Tests compare the results.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source).environment.overlay()


def _shorten_lookups(environment: Any) -> None:
    """Answers `message.role`, `loop.last`, `text.strip` and their like at once.

    The sandbox's checks take most of a template's time, and allow these. It still judges the rest.
    """
    from jinja2.runtime import LoopContext
    from jinja2.utils import Namespace

    checked = environment.getattr
    holders = (LoopContext, Namespace, environment.globals["namespace"])

    def lookup(holder: Any, name: str) -> Any:
        kind = type(holder)
        if kind is dict:
            if name not in DICT_ATTRIBUTES:
                return holder[name] if name in holder else environment.undefined(obj=holder, name=name)
        elif kind is str and name in STRING_METHODS:
            return getattr(holder, name)
        elif kind in holders and name[0] != "_":
            value = getattr(holder, name, checked)
            if type(value) in PLAIN_TYPES:
                return value
        return checked(holder, name)

    environment.getattr = lookup
