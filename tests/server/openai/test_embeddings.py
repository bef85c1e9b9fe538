"""The routes of embedders, rerankers and classifiers."""

import pytest
import torch
from openai import BadRequestError, OpenAI
from torch.nn.functional import normalize

from tests.support.pooling import TEXTS, pooled, run_alone, save_pooling
from tests.support.servers import serve_in_process

CLASSIFIER = "AutoModelForSequenceClassification"
SHORT = {"max_position_embeddings": 200}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    model, tokenizer = save_pooling(folder, "bert", is_matryoshka=True, **SHORT)
    expected = torch.stack([pooled(model, tokenizer.encode(text), "mean") for text in TEXTS])
    with serve_in_process(folder) as server, OpenAI(base_url=server.openai_url, api_key="none") as client:
        yield server, client, expected


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 8}], ids=str)
def test_openais_client_gets_vectors_that_are_cut_and_then_normalised(embedder, options):
    _, client, expected = embedder
    reply = client.embeddings.create(model="any", input=TEXTS, **options)
    actual = torch.tensor([each.embedding for each in reply.data])
    torch.testing.assert_close(actual, normalize(expected[:, : options.get("dimensions")]), rtol=0, atol=1e-3)
    assert [each.index for each in reply.data] == list(range(5)) and reply.usage.prompt_tokens > 200


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"encoding_format": "hex"}, "encoding_format"),
        ({"dimensions": 0}, "dimensions"),
        ({"dimensions": 99999}, "up to 72"),
        ({"input": []}, "input is empty"),
        ({"input": [[1], []]}, "input is empty"),
        ({"input": "x" * 300}, "200 tokens"),
        ({"input": ["a"] * 5000}, "4096"),
        *(({"input": [[token]]}, "check_embedding_ctx_length=False") for token in (-1, 270, 2**63)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_a_400_that_names_the_cause(embedder, options, named):
    with pytest.raises(BadRequestError, match=named):
        embedder[1].embeddings.create(**{"model": "any", "input": "a"} | options)


def test_vllms_fields_turn_normalising_off_and_cut_the_input(embedder):
    server, _, expected = embedder
    raw = server.ask("/v1/embeddings", input=TEXTS[0], use_activation=False)["data"][0]["embedding"]
    assert raw == pytest.approx(expected[0].tolist(), abs=1e-3)
    cut, short = (server.ask("/v1/embeddings", input=text, truncate_prompt_tokens=5) for text in ("abcdef", "abc"))
    assert cut == short and cut["usage"]["prompt_tokens"] == 5
    assert server.ask("/v1/embeddings", input="x" * 300, truncate_prompt_tokens=-1)["usage"]["prompt_tokens"] == 200


def test_any_embedder_takes_its_own_width_as_dimensions(tmp_path):
    save_pooling(tmp_path, "bert", **SHORT)
    with serve_in_process(tmp_path) as server:
        assert server.ask("/v1/embeddings", input="a", dimensions=72) == server.ask("/v1/embeddings", input="a")
        assert "is_matryoshka" in server.post("/v1/embeddings", json={"input": "a", "dimensions": 71}).text


def test_encode_answers_one_text_with_an_object_and_a_batch_with_a_list(embedder):
    server, _, expected = embedder
    one, many = server.ask("/encode", text=TEXTS[0], rid="r"), server.ask("/encode", text=TEXTS[:1])
    assert one["meta_info"] == {"id": "r", "prompt_tokens": 3} and many[0]["embedding"] == one["embedding"]
    assert one["embedding"] == pytest.approx(normalize(expected)[0].tolist(), abs=1e-3)
    assert server.get("/health").status_code == 200 and not server.get("/model_info").json()["is_generation"]


def test_a_route_that_does_not_suit_the_model_says_which_does(embedder, server):
    chat = {"messages": [{"role": "user", "content": "a"}]}
    for asked, path, body, hint in (
        (embedder[0], "/generate", {"text": "a"}, "/v1/embeddings"),
        (embedder[0], "/v1/chat/completions", chat, "/v1/embeddings"),
        (embedder[0], "/v1/classify", {"input": "a"}, "/v1/embeddings"),
        (embedder[0], "/v1/rerank", {"query": "a", "documents": ["b"]}, "cross-encoder"),
        (embedder[0], "/v1/rerank", {"query": "a", "documents": ["b"], "instruct": "c"}, "instruct"),
        (server, "/v1/rerank", {"query": 'a "yes"', "documents": ['b "no"']}, "--chat-template"),
        (server, "/v1/embeddings", {"input": "a"}, "--is-embedding"),
    ):
        reply = asked.post(path, json=body)
        assert reply.status_code == 400 and hint in reply.text


def test_rerank_gives_the_best_documents_first_with_the_activation_that_the_config_names(tmp_path):
    sigmoid = {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Sigmoid"}
    model, tokenizer = save_pooling(
        tmp_path, "xlm-roberta", CLASSIFIER, num_labels=1, type_vocab_size=1, **sigmoid, **SHORT
    )
    scores = torch.stack([run_alone(model, tokenizer.encode("q", text)).logits[0, 0] for text in TEXTS]).sigmoid()
    with serve_in_process(tmp_path) as server:
        ranked = server.ask("/v1/rerank", query="q", documents=TEXTS, top_n=3)
        [raw] = server.ask("/v1/rerank", query="q", documents=TEXTS[0], top_n=0, use_activation=False)
    assert raw["score"] == pytest.approx(scores[0].logit().item(), abs=1e-3)
    best = scores.topk(3)
    assert [(each["index"], each["document"]) for each in ranked] == [(at, TEXTS[at]) for at in best.indices.tolist()]
    assert [each["score"] for each in ranked] == pytest.approx(best.values.tolist(), abs=1e-3)


def test_a_decoder_reranks_by_the_odds_of_yes_against_no(tmp_path):
    model, tokenizer = save_pooling(tmp_path, "qwen3", "AutoModelForCausalLM", vocab_size=300)
    tokenizer.add_tokens(["yes", "no"])
    question = 'Say "yes" or "no". %s Query: %s Document: %s Answer:'
    slots = ("{{ instruct | default('Does it fit?') }}", "{{ messages[0].content }}", "{{ messages[1].content }}")
    tokenizer.chat_template = question % slots
    tokenizer.save_pretrained(tmp_path)
    answers = tokenizer.convert_tokens_to_ids(["yes", "no"])
    with serve_in_process(tmp_path) as server:
        for instruct in (None, "Is it long?"):
            prompts = [tokenizer.encode(question % (instruct or "Does it fit?", "q", text)) for text in TEXTS]
            scores = torch.stack([run_alone(model, ids).logits[0, -1, answers].softmax(0)[0] for ids in prompts])
            ranked, best = server.ask("/v1/rerank", query="q", documents=TEXTS, instruct=instruct), scores.topk(5)
            assert [each["index"] for each in ranked] == best.indices.tolist()
            assert [each["score"] for each in ranked] == pytest.approx(best.values.tolist(), abs=1e-4)
        assert "truncate" in server.post("/v1/rerank", json={"query": "q", "documents": ["a"], "truncate": True}).text


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_classify_names_the_likeliest_label(tmp_path, problem):
    labels = {0: "bad", 1: "fair", 2: "good"}
    model, tokenizer = save_pooling(tmp_path, "bert", CLASSIFIER, id2label=labels, problem_type=problem, **SHORT)
    logits = run_alone(model, tokenizer.encode("one")).logits[0]
    with serve_in_process(tmp_path) as server:
        (entry,), raw = server.ask("/v1/classify", input="one")["data"], server.ask("/classify", text="one")
        assert server.ask("/v1/classify", input="one", use_activation=False)["data"][0]["probs"] == raw["embedding"]
    assert raw["embedding"] == pytest.approx(logits.tolist(), abs=1e-3)
    assert entry["probs"] == pytest.approx((logits.sigmoid() if problem else logits.softmax(0)).tolist(), abs=1e-3)
    assert (entry["label"], entry["num_classes"]) == (labels[int(logits.argmax())], 3)
