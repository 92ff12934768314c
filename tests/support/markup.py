"""Small tokenizers, and chat templates that write tool calls as each family of models does."""

from functools import cache

from tokenizers import ByteLevelBPETokenizer, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_ITEMS = "{% for k, v in c.function.arguments.items() %}"
_EACH, _END = "{% for c in m.tool_calls %}", "{% endfor %}"
_HERMES = '<tool_call>\n{"name": "' + _NAME + '", "arguments": ' + _ARGUMENTS + "}\n</tool_call>"

# How calls are written, the special tokens, and the added tokens that are not special.
FAMILIES = {
    "Hermes": (_EACH + _HERMES + _END, [], ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "Hermes in plain text": (_EACH + _HERMES + _END + "{# </think> #}", [], []),
    "Qwen XML": (
        f"{_EACH}<tool_call>\n<function={_NAME}>\n{_ITEMS}"
        + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
        + f"{_END}</function>\n</tool_call>{_END}",
        [],
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    ),
    "Gemma 4": (
        f"{_EACH}<|tool_call>call:{_NAME}"
        + "{{ '{' }}"
        + _ITEMS
        + '{{ k }}:<|"|>{{ v }}<|"|>'
        + f"{_END}}}<tool_call|>{_END}",
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<|channel>", "<channel|>"],
        [],
    ),
    "Mistral": (
        f"{_EACH}[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}{_END}",
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
        [],
    ),
    "Mistral list": (
        f"[TOOL_CALLS][{_EACH}"
        + "{{ raise_exception('An id has nine characters') if c.id | length != 9 else c.function | tojson }}"
        + f"{_END}]",
        ["[TOOL_CALLS]"],
        [],
    ),
    "Llama 3": (
        f'<|end_header_id|>{_EACH}{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}{_END}',
        ["<|end_header_id|>", "<|python_tag|>", "<|eom_id|>"],
        [],
    ),
}


def chat_template(calls=FAMILIES["Hermes"][0]):
    """ChatML. With `think` true the prompt opens a thought, and with it false the prompt closes one."""
    return (
        "{% if tools %}<|im_start|>system\nYou can call these functions:\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if think is defined %}{{ '<think>\\n' ~ ('' if think else '<' ~ '/think>\\n\\n') }}{% endif %}{% endif %}"
    )


def byte_tokenizer(family="Hermes"):
    """Byte-level, with a few merges and under 320 tokens."""
    calls, special, added = FAMILIES[family]
    return tokenizer_of(special, added, chat_template(calls))


def tokenizer_of(special, added, template):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_bytes()), eos_token="<|im_end|>")
    tokenizer.add_tokens(["<|im_start|>", *special], special_tokens=True)
    tokenizer.add_tokens(added)
    tokenizer.chat_template = template
    return tokenizer


@cache
def _bytes():
    bytewise = ByteLevelBPETokenizer()
    bytewise.train_from_iterator(['{"name": "the weather", "arguments": {}}'] * 2, vocab_size=290, show_progress=False)
    return bytewise.to_str()


def fallback_tokenizer():
    """As Llama 2's: a space is put before a text, and most characters are spelled in bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz", "▁o", "▁ok"]
    merges = [("▁", "o"), ("▁o", "k")]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=chat_template())
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    return tokenizer
