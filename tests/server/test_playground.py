"""The page at `/`, in a real browser and against a real server."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest
from selenium.webdriver import ActionChains, Keys

from headrace.errors import RequestError
from headrace.frontend.output_processor import RequestState
from headrace.server.playground import FILES
from tests.multimodal.families import CASES
from tests.server.browser import chromium, visit
from tests.support.engines import wait_until
from tests.support.servers import command, route_as_users_do, serve_as_users_do, serve_in_process
from tests.support.tiny import BOS, byte_tokenizer, random_model, reference_logprobs
from tests.support.vision import data_uri, file_of, picture

TEMPLATE = """\
{%- for message in messages %}{{ message.role }}:
{%- if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{{- 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{%- endfor %}{% if tools %}{{ tools | length }} tools {% endif %}assistant:"""
MARKUP = "<img src=x onerror=alert(1)><b>&amp;</b>"
TOOLS = '[{"type": "function", "function": {"name": "add"}}]'
KEY = "sesame"
TRANSFER = """
const data = new DataTransfer();
data.items.add(new File([Uint8Array.from(arguments[0])], "a.png", {type: "image/png"}));
const paste = new ClipboardEvent("paste", {clipboardData: data});
const drop = new DragEvent("drop", {dataTransfer: data, bubbles: true});
document.getElementById("prompt").dispatchEvent({paste, drop}[arguments[1]]);"""


def call(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': arguments})}\n</tool_call>"


def transfer(page, how, image):
    page.browser.execute_script(TRANSFER, list(file_of(image)), how)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def gifted(tmp_path_factory):
    """A server whose model sees, reasons and calls tools."""
    folder = tmp_path_factory.mktemp("gifted")
    (template := folder / "template.txt").write_text(TEMPLATE.replace("MARKER", CASES["qwen2_vl"](folder).marker))
    with serve_in_process(folder, chat_template=template, reasoning_parser="qwen3") as client:
        yield client


@pytest.fixture
def page(browser, gifted):
    with visit(browser, gifted.url) as page:
        yield page


@pytest.fixture
def plain_page(browser, server):
    with visit(browser, server.url) as page:
        yield page


def test_only_the_pages_own_files_are_served_and_each_under_a_strict_policy(server):
    for path in ("/", *(f"/playground/{name}" for name in FILES)):
        policy = server.get(path).raise_for_status().headers["content-security-policy"]
        assert "default-src 'none'" in policy and not re.search(r"unsafe|\*|http", policy)
    for name in ("missing.js", "__init__.py", "..%2F__init__.py"):
        assert server.get(f"/playground/{name}").status_code == 404


def test_a_reply_streams_in_and_the_next_request_carries_the_conversation(page, script, forward_hook):
    forward_hook.delay = 0.01
    script.say("<think>Be brief.</think>Grüße,\n\n世界")
    page.set(system="Be kind.")
    page.ask("Hi" + Keys.SHIFT + Keys.ENTER + Keys.NULL + "there")
    assert page.texts(".content") == ["Grüße,\n\n世界"]
    copy = "getSelection().selectAllChildren(arguments[0]); return getSelection().toString()"
    assert page.browser.execute_script(copy, page.find(".content")) == "Grüße,\n\n世界"
    assert page.texts(".reasoning .text") == []
    page.find(".reasoning summary").click()
    assert page.texts(".reasoning .text") == ["Be brief."]

    page.ask("More")
    assert page.last_body()["messages"] == [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "Hi\nthere"},
        {"role": "assistant", "content": "Grüße,\n\n世界", "reasoning_content": "Be brief."},
        {"role": "user", "content": "More"},
    ]
    script.say("Other")
    page.press(".again")
    assert page.texts(".content") == ["Grüße,\n\n世界", "Other"] and len(page.texts(".again")) == 1
    page.press("#new-chat")
    page.ask("Afresh")
    assert page.texts(".question p") == ["Afresh"] and len(page.last_body()["messages"]) == 2


def test_markup_stays_text_wherever_it_comes_from(page, script):
    script.say(f"<think>{MARKUP}</think>{MARKUP}\n{call(a=MARKUP)}")
    page.set(tools=TOOLS)
    page.ask(MARKUP)
    page.find(".reasoning summary").click()
    assert page.texts(".question p, .reasoning .text, .content") == [MARKUP] * 3
    assert json.loads(page.texts(".arguments")[0]) == {"a": MARKUP}
    page.find("#show-tokens").click()
    assert page.texts(".tokens")[0].count(MARKUP) == 3
    assert page.find_all("#turns img, #turns b:not(.name)") == []
    attempt = "try { document.body.innerHTML = 'x' } catch (error) { return error.name }"
    assert page.browser.execute_script(attempt) == "TypeError"
    page.browser.get_log("browser")  # which now tells of that attempt


@pytest.mark.slow
def test_typed_results_go_back_under_their_calls_ids(page, script):
    script.say(f"{call(a=1)}\n{call(a=2)}")
    page.set(tools=TOOLS)
    page.ask("Add")
    assert page.texts(".call p") == ['add {"a": 1}', 'add {"a": 2}']
    for field, result in zip(page.find_all(".call textarea"), ("one", "two"), strict=True):
        field.send_keys(result)
    script.say("Three.")
    page.press(".calls button")
    _, assistant, *results = page.last_body()["messages"]
    assert [each["function"] for each in assistant["tool_calls"]] == [
        {"name": "add", "arguments": f'{{"a": {a}}}'} for a in (1, 2)
    ]
    ids = [each["id"] for each in assistant["tool_calls"]]
    assert [(each["tool_call_id"], each["content"]) for each in results] == [(ids[0], "one"), (ids[1], "two")]
    assert page.texts(".content") == ["Three."] and page.texts(".calls button") == []


@pytest.mark.slow
def test_a_call_that_is_cut_off_takes_no_result_and_is_not_sent_back(page, script):
    script.say(call(a="a long value"))
    page.set(tools=TOOLS, max_tokens=52)
    page.ask("Add")
    assert page.texts(".call .name") == ["add"] and page.texts(".call textarea") == []
    assert page.texts(".summary")[0].startswith("Cut off at the token limit · 52 tokens")
    page.ask("Again")
    assert page.last_body()["messages"][1] == {"role": "assistant", "content": ""}


@pytest.mark.slow
def test_attached_pasted_and_dropped_images_reach_the_model(page, script, tmp_path):
    script.say("Seen")
    images = [picture(40, 30, seed) for seed in range(4)]
    for index in (0, 1):
        images[index].save(tmp_path / f"{index}.png")
    (tmp_path / "broken.png").write_text("no picture")
    page.find("#files").send_keys("\n".join(str(tmp_path / f"{name}.png") for name in (0, 1, "broken")))
    page.wait_for("#problem", "broken.png cannot be read as an image.")
    page.find(".attachment").click()
    for count, how in ((2, "paste"), (3, "drop")):
        transfer(page, how, images[count])
        wait_until(lambda count=count: len(page.find_all(".attachment")) == count)
    page.ask("Look")
    *parts, text = page.last_body()["messages"][0]["content"]
    assert [part["image_url"]["url"] for part in parts] == [data_uri(image) for image in images[1:]]
    assert text == {"type": "text", "text": "Look"} and page.texts(".content") == ["Seen"]
    assert [each.get_property("naturalWidth") for each in page.find_all(".question img")] == [40] * 3


@pytest.mark.slow
def test_a_model_without_eyes_is_offered_no_images(plain_page):
    transfer(plain_page, "paste", picture(40, 30))
    assert plain_page.texts("#problem, #attach, .attachment") == ["This model does not take images."]


@pytest.mark.slow
def test_every_sampling_control_and_the_schema_are_sent_and_honoured(page, gifted):
    numbers = {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "max_tokens": 60, "seed": 7}
    numbers |= {"repetition_penalty": 1.1, "presence_penalty": -0.5, "top_logprobs": 2}
    schema = {"type": "string", "pattern": "^[a-z]{20}$"}
    page.set(**numbers, reasoning_effort="none", schema=json.dumps(schema))
    page.ask("Hi")
    assert page.last_body().items() >= (numbers | {"reasoning_effort": "none"}).items()
    messages = [{"role": "user", "content": "Hi"}]
    direct = gifted.ask(
        "/v1/chat/completions", messages=messages, logprobs=True, json_schema=json.dumps(schema), **numbers
    )
    assert page.texts(".content") == [direct["choices"][0]["message"]["content"]]
    assert re.fullmatch("[a-z]{20}", json.loads(page.texts(".content")[0]))


@pytest.mark.slow
@pytest.mark.parametrize("box", ["tools", "schema"])
def test_the_server_accepts_each_example(page, box):
    page.set(max_tokens=2)
    page.unfold(box)
    page.press(f"[data-example={box}]")
    page.ask("Hi")
    assert {"tools": "tools", "schema": "response_format"}[box] in page.last_body()
    assert page.texts(".error") == [] and len(page.texts(".summary")) == 1


@pytest.mark.slow
def test_tokens_show_transformers_probabilities_on_hover_and_on_focus(plain_page):
    page = plain_page
    page.set(temperature=0, max_tokens=3, top_logprobs=4)
    page.ask("Hi")
    page.find("#show-tokens").click()
    model, token_ids = random_model(), [BOS, *byte_tokenizer().encode("user: Hi<|end|>assistant: ")[1:]]
    expected = []
    for _ in range(3):
        best = reference_logprobs(model, token_ids)[-1].exp().topk(4)
        expected.append(pytest.approx((100 * best.values).tolist(), abs=0.06))
        token_ids.append(int(best.indices[0]))

    def shares():
        return [float(each.removesuffix("%")) for each in page.texts("#alternatives .share")]

    tokens = page.find_all(".tokens span")
    ActionChains(page.browser, duration=0).move_to_element(tokens[2]).perform()
    assert shares() == expected[2] and len(page.texts(".alternative.chosen:first-child")) == 1
    ActionChains(page.browser, duration=0).move_to_element(page.find("h1")).perform()
    assert shares() == []
    page.find("#new-chat").send_keys(Keys.TAB)
    for key, shown in ((Keys.NULL, expected[0]), (Keys.RIGHT, expected[1]), (Keys.END, expected[2]), (Keys.ESCAPE, [])):
        page.browser.switch_to.active_element.send_keys(key)
        assert shares() == shown


@pytest.mark.slow
def test_a_sure_token_has_another_colour_than_a_guess_and_a_split_character_shows_once(plain_page):
    page = plain_page
    page.set(schema='{"type": "string", "pattern": "^é[a-z]$"}')
    page.ask("Hi")
    page.find("#show-tokens").click()
    assert page.texts(".tokens span")[:3] == ['"', "", "é"]
    _, half, forced, guessed, *_ = page.find_all(".tokens span")
    assert forced.value_of_css_property("background-color") != guessed.value_of_css_property("background-color")
    half.click()
    assert page.texts(".alternative span") == ["\\xc3", "100.0%"]


@pytest.mark.slow
def test_stop_keeps_what_has_come_and_frees_the_engine(page, gifted, script, forward_hook):
    script.say("a" * 900)
    forward_hook.delay = 0.2
    page.send("Go")
    page.wait_for(".content", "aa")
    page.wait_for("#load", "1 running")
    wait_until(lambda: page.texts("#throughput b") != ["0"])
    page.press("#stop")
    wait_until(lambda: gifted.load()["running"] == 0)
    assert forward_hook.steps < 900 and page.texts(".error") == []
    assert re.fullmatch("a+", page.texts(".content")[0]) and page.texts(".summary")[0].startswith("Stopped")


@pytest.mark.slow
def test_a_refused_message_returns_to_the_box_with_the_reason(page, script):
    script.say("Fine")
    page.expected_failures = ["status of 400"]
    page.find("#prompt").send_keys("Hi")
    for name, value, reason in (("top_p", 3, "top_p"), ("seed", "1e", "Seed is not a number"), ("tools", "[", "JSON")):
        page.set(**{name: value})
        page.press("#send")
        assert reason in page.texts("#problem")[0]
        assert page.find_all("article") == [] and page.find("#prompt").get_property("value") == "Hi"
        page.set(**{name: ""})
    page.press("#send")
    assert page.texts(".content, .error") == ["Fine"]


@pytest.mark.slow
def test_a_failure_in_the_middle_of_a_reply_is_shown_under_it(page, script, forward_hook, monkeypatch):
    def fail(*_):
        raise RequestError(MARKUP, 500)

    script.say("a" * 900)
    forward_hook.delay = 0.2
    page.send("Go")
    page.wait_for(".content", "a")
    monkeypatch.setattr(RequestState, "_decode", fail)
    page.settle()
    assert page.texts(".reply .error") == [MARKUP] and page.texts(".content")[0].startswith("a")


@pytest.mark.slow
def test_the_plot_follows_the_servers_cache_hit_rate(plain_page, server):
    for _ in range(2):
        server.ask("/generate", text="b" * 300, sampling_params={"max_new_tokens": 1})
    [load] = server.get("/v1/loads").json()["loads"]
    assert load["cache_hit_rate"] > 0.1

    def height():
        line = "return document.querySelector('#hit-rate polyline').getAttribute('points')"
        return 1 - float(plain_page.browser.execute_script(line).rpartition(",")[2])

    wait_until(lambda: height() == pytest.approx(load["cache_hit_rate"]))
    assert float(plain_page.texts("#hit-rate b")[0][:-1]) == pytest.approx(100 * load["cache_hit_rate"], abs=0.5)


@pytest.mark.slow
def test_the_key_is_asked_for_and_goes_only_into_a_header(browser, tiny_llama, script):
    script.say("Welcome")
    with serve_in_process(tiny_llama, api_key=KEY) as server, visit(browser, server.url, ready="#unlock") as page:
        assert httpx.get(f"{server.url}/v1/loads", trust_env=False).status_code == 401
        page.expected_failures = ["status of 401"]
        page.find("#key").send_keys("ключ", Keys.ENTER)
        page.wait_for("#outage", "did not accept that key")
        page.find("#key").send_keys(KEY, Keys.ENTER)
        page.wait_for("#load", "running")
        page.ask("Hi")
        assert page.texts(".content, .error, #unlock") == ["Welcome"]
        assert not any(KEY in each["url"] + each.get("postData", "") for each in page.requests())
        assert browser.execute_script("return [localStorage.length, sessionStorage.length, document.cookie]") == [
            0,
            0,
            "",
        ]
        assert browser.current_url == f"{server.url}/" and KEY not in browser.page_source


@pytest.mark.slow
def test_a_phone_needs_no_sideways_scrolling_and_the_colours_follow_the_system(page, script):
    script.say("w" * 120)
    page.resize(340, 640)
    page.ask("w" * 120)
    widest = "return Math.max(...[...document.querySelectorAll('html, #scroller, aside')].map((e) => e.scrollWidth))"
    assert page.browser.execute_script(widest) <= 340 and page.texts("aside") == []
    page.find("#show-settings").click()
    assert page.browser.execute_script(widest) <= 340 and page.find("[name=temperature]").is_displayed()
    for scheme, bright in (("dark", False), ("light", True)):
        page.prefer(scheme)
        red = int(re.search(r"\d+", page.find("body").value_of_css_property("background-color"))[0])
        assert (red > 128) == bright


@pytest.mark.slow
def test_it_works_behind_replicas_and_a_router_and_tells_when_they_are_gone(browser, tiny_llama, tmp_path):
    with (
        serve_as_users_do(command("serve", tiny_llama, dp_size=2), tmp_path / "server.log") as (_, server),
        route_as_users_do([server.url], tmp_path / "router.log") as (router, routed),
    ):
        assert routed.get("/").headers["content-security-policy"] == server.get("/").headers["content-security-policy"]
        for url in (server.url, routed.url):
            with visit(browser, url) as page:
                page.set(schema='{"const": "fine"}')
                page.ask("Hi")
                assert page.texts(".content") == ['"fine"'] and page.texts("#load")[0].startswith("2 replicas")
                assert len(page.texts("#hit-rate polyline")) == 2
        with visit(browser, routed.url) as page:
            page.expected_failures = ["net::ERR_"]
            router.kill()
            page.wait_for("#outage", "The server cannot be reached.")


@pytest.mark.slow
def test_a_wheel_holds_every_file(tmp_path):
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, root], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {f"headrace/server/playground/static/{name}" for name in FILES} <= set(wheel.namelist())
