"""Images over HTTP, sent by the real clients."""

import pytest
import torch
from anthropic import Anthropic
from openai import OpenAI

from tests.support.servers import serve_in_process
from tests.support.vision import data_uri, picture

ONE, TWO = picture(70, 41), picture(33, 90, seed=1)


def image_part(image, **options):
    return {"type": "image_url", "image_url": {"url": data_uri(image), **options}}


def text_part(text):
    return {"type": "text", "text": text}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture(scope="module")
def server(tiny_qwen):
    with serve_in_process(tiny_qwen[0], limit_mm_data_per_request='{"image": 2}') as client:
        yield client


@pytest.fixture(scope="module")
def openai(server):
    with OpenAI(base_url=server.openai_url, api_key="none", max_retries=0) as client:
        yield client


def test_a_chat_with_two_images_gets_transformers_answer(server, openai, tiny_qwen):
    _, reference = tiny_qwen
    messages = user(text_part("Is"), image_part(ONE), text_part("like"), image_part(TWO))
    options = {"max_tokens": 5, "temperature": 0, "logprobs": True, "extra_body": {"return_meta_info": True}}
    reply = openai.chat.completions.create(model="", messages=messages, **options)
    logprobs, output_ids, _ = zip(*reply.choices[0].meta_info["output_token_logprobs"], strict=True)

    blank = {"type": "image"}
    shown = user(text_part("Is"), blank, text_part("like"), blank)
    text = reference.processor.apply_chat_template(shown, add_generation_prompt=True).removeprefix("<s>")
    prompt, expected = reference.logprobs(text, [ONE, TWO], output_ids)
    assert server.ask("/tokenize", messages=messages)["tokens"] == prompt
    assert reply.usage.prompt_tokens == len(prompt)
    torch.testing.assert_close(torch.tensor(logprobs), expected.max(1).values, atol=1e-3, rtol=0)


def test_the_agents_protocols_take_images_as_chat_does(server, openai):
    chat = openai.chat.completions.create(
        model="", messages=user(image_part(ONE), text_part("What?")), max_tokens=16, temperature=0
    )
    parts = [{"type": "input_image", "image_url": data_uri(ONE)}, {"type": "input_text", "text": "What?"}]
    response = openai.responses.create(model="", input=user(*parts), max_output_tokens=16, temperature=0)
    source = {"type": "base64", "media_type": "image/png", "data": data_uri(ONE).partition(",")[2]}
    blocks = user({"type": "image", "source": source}, text_part("What?"))
    with Anthropic(base_url=str(server.base_url), api_key="none", max_retries=0) as anthropic:
        message = anthropic.messages.create(model="", messages=blocks, max_tokens=16, extra_body={"temperature": 0})
        counted = anthropic.messages.count_tokens(model="", messages=blocks)
    assert response.output_text == message.content[0].text == chat.choices[0].message.content
    assert response.usage.input_tokens == counted.input_tokens == chat.usage.prompt_tokens


def test_a_tool_can_return_an_image(server):
    def tokens(*content):
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": list(content)}
        messages = [*user(text_part("Look.")), {"role": "assistant", "content": [call]}, *user(result)]
        return server.ask("/v1/messages/count_tokens", messages=messages)["input_tokens"]

    alone = [server.ask("/tokenize", messages=user(*parts))["count"] for parts in ([image_part(ONE)], [])]
    assert tokens({"type": "image", "source": {"type": "url", "url": data_uri(ONE)}}) - tokens() == alone[0] - alone[1]


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_typed_marker_stays_text(server, tiny_qwen, role):
    def tokens(text):
        messages = [{"role": role, "content": text}, *user(image_part(ONE))]
        assert server.ask("/v1/chat/completions", messages=messages, max_tokens=1)["choices"]
        return server.ask("/tokenize", messages=messages)["tokens"]

    tokenizer = tiny_qwen[1].processor.tokenizer
    typed, plain = tokens("<|image_pad|>"), tokens("#")
    at = plain.index(ord("#"))
    spelled = tokenizer.encode("<|image_pad|>", add_special_tokens=False, split_special_tokens=True)
    assert typed == plain[:at] + spelled + plain[at + 1 :]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([image_part(ONE)] * 3, "3 image inputs, and --limit-mm-data-per-request allows 2"),
        ([image_part(ONE), {"type": "image_url", "image_url": "data:image/png;base64,AAAA"}], "Image 2 cannot be used"),
        ([{"type": "image_url", "image_url": "data:image/png;base64,@"}], "not valid base64"),
        ([image_part(picture(900, 2))], "aspect ratio"),
        ([image_part(ONE, detail="most")], "detail"),
        ([image_part(ONE, max_dynamic_patch=2)], "max_dynamic_patch is not supported"),
        ([{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}], "takes no audio"),
        ([{"type": "video_url", "video_url": {"url": "data:,"}}], "video_url"),
    ],
)
def test_bad_media_are_refused_with_the_cause(server, parts, cause):
    response = server.post("/v1/chat/completions", json={"messages": user(*parts)})
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/score", "/v1/chat/completions"])
def test_a_route_without_image_data_refuses_it(server, path):
    body = {
        "/v1/completions": {"prompt": "a"},
        "/v1/score": {"query": "a", "items": "b", "label_token_ids": [1]},
        "/v1/chat/completions": {"messages": user(text_part("a"))},
    }[path]
    assert "image_data is not supported" in server.post(path, json=body | {"image_data": data_uri(ONE)}).text


def test_the_server_says_what_it_understands(server):
    about = server.get("/model_info").json()
    assert (about["has_image_understanding"], about["has_audio_understanding"]) == (True, False)
