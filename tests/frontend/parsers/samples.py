"""The same calls, as each model's template writes them."""

FIRST = '{"city": "Tromsø \\"N\\" }", "days": 2, "metric": true, "tags": ["a", "b"]}'
CALLS = [("get_weather", {"city": 'Tromsø "N" }', "days": 2, "metric": True, "tags": ["a", "b"]}), ("get_time", {})]

ENVELOPES = (f'{{"name": "get_weather", "arguments": {FIRST}}}', '{"name": "get_time", "arguments": {}}')
LLAMA = "; ".join(ENVELOPES).replace('"arguments"', '"parameters"')
PYTHON = '[get_weather(city="Tromsø \\"N\\" }", days=2, metric=True, tags=["a", "b"]), get_time()]'
GLM = (
    '<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Tromsø "N" }</arg_value>\n'
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n<arg_key>metric</arg_key>\n<arg_value>true</arg_value>\n"
    '<arg_key>tags</arg_key>\n<arg_value>["a", "b"]</arg_value>\n</tool_call>\n<tool_call>get_time\n</tool_call>'
)

SAMPLES = {
    "hermes": ("hermes", "\n".join(f"<tool_call>\n{envelope}\n</tool_call>" for envelope in ENVELOPES)),
    "qwen3_coder": (
        "qwen3_coder",
        '<tool_call>\n<function=get_weather>\n<parameter=city>\nTromsø "N" }\n</parameter>\n'
        "<parameter=days>\n2\n</parameter>\n<parameter=metric>\nTrue\n</parameter>\n"
        '<parameter=tags>\n["a", "b"]\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=get_time>\n</function>\n</tool_call>",
    ),
    "llama3": ("llama3", LLAMA),
    "llama3 tagged": ("llama3", f"<|python_tag|>{LLAMA}"),
    "pythonic": ("pythonic", PYTHON),
    "pythonic tagged": ("pythonic", f"<|python_start|>{PYTHON}<|python_end|>"),
    "mistral array": ("mistral", f'[TOOL_CALLS][{ENVELOPES[0][:-1]}, "id": "a1B2c3D4e"}}, {ENVELOPES[1]}]'),
    "mistral args": ("mistral", f"[TOOL_CALLS]get_weather[ARGS]{FIRST}[TOOL_CALLS]get_time[ARGS]{{}}"),
    "mistral ids": (
        "mistral",
        f"[TOOL_CALLS]get_weather[CALL_ID]a1B2c3D4e[ARGS]{FIRST}[TOOL_CALLS]get_time[CALL_ID]f5G6h7I8j[ARGS]{{}}",
    ),
    "granite": ("granite", f"<|tool_call|>[{', '.join(ENVELOPES)}]"),
    "granite 3.1": ("granite", f"<tool_call>[{', '.join(ENVELOPES)}]"),
    "deepseekv3": (
        "deepseekv3",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n```json\n{FIRST}\n```"
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>get_time\n```json\n{}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseekv31": (
        "deepseekv31",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{FIRST}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>get_time<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "glm45": ("glm45", GLM),
    "glm47": ("glm47", GLM.replace("\n", "")),
    "kimi_k2": (
        "kimi_k2",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>{FIRST}"
        "<|tool_call_end|><|tool_call_begin|>functions.get_time:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "gpt-oss": (
        "gpt-oss",
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{FIRST}<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.get_time <|constrain|>json<|message|>{}",
    ),
    "gpt-oss recipient first": (
        "gpt-oss",
        f" to=functions.get_weather<|channel|>commentary json<|message|>{FIRST}<|end|><|start|>assistant"
        " to=functions.get_time<|channel|>commentary json<|message|>{}",
    ),
}
UNMARKED = ("llama3", "pythonic", "gpt-oss recipient first")

# By parser: the opening, and all that stands between the reasoning and the content.
THINKING = {
    "qwen3": ("<think>", "</think>\n\n"),
    "qwen3-thinking": ("<think>", "</think>\n\n"),
    "deepseek-r1": ("<think>", "</think>\n\n"),
    "deepseek-v3": ("<think>", "</think>"),
    "glm45": ("\n<think>", "</think>"),
    "gemma4": ("<|channel>thought", "<channel|>"),
    "kimi": ("◁think▷", "◁/think▷"),
    "kimi_k2": ("<think>", "</think>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
}
