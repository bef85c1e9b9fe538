"""Chat templates that are only in a publisher's code, under the names by which SGLang's --chat-template knows them."""

DEEPSEEK_TURNS = (
    "{% for message in messages %}{% set content = message.content | trim %}"
    "{% if message.role == 'assistant' %}{{ '<|Assistant|>: ' + content + eos_token }}"
    "{% elif message.role == 'user' %}{{ '<|User|>: ' + content + '\n\n' }}"
    "{% elif content %}{{ content + '\n\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|Assistant|>:{% endif %}"
)
NAMED_TEMPLATES = {
    "gme-qwen2-vl": (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% for part in message.content %}"
        "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
        "{% endfor %}<|im_end|>\n"
        "{% endfor %}<|im_start|>assistant\n<|endoftext|>"
    ),
    "deepseek-vl2": "{{ bos_token }}" + DEEPSEEK_TURNS,
    "janus-pro": (
        "{{ bos_token }}{% if messages[0].role != 'system' %}"
        "You are a helpful language and vision assistant. You are able to understand the visual content that the user "
        "provides, and assist the user with a variety of tasks using natural language.\n\n{% endif %}" + DEEPSEEK_TURNS
    ),
    "chatml-llava": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
}
USUAL_TEMPLATES = {  # by model_type, where a checkpoint has none
    "deepseek_vl_v2": NAMED_TEMPLATES["deepseek-vl2"],
    "multi_modality": NAMED_TEMPLATES["janus-pro"],
}
