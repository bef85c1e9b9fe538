"""Chat templates that are only in a publisher's code, under the names by which SGLang's --chat-template knows them."""

NAMED_TEMPLATES = {
    "gme-qwen2-vl": (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% for part in message.content %}"
        "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
        "{% endfor %}<|im_end|>\n"
        "{% endfor %}<|im_start|>assistant\n<|endoftext|>"
    ),
}
