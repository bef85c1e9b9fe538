"""Pooling models (embedders, rerankers, classifiers and reward models) against transformers, on tiny weights."""

import json

import pytest
import torch
from torch.nn.functional import normalize

from headrace import RequestError, StartupError
from tests.models.test_loading import edit_tensors
from tests.support.engines import DEVICES, load_of, open_engine
from tests.support.pooling import TEXTS, pooled, run_alone, save_modules, save_pooling, vectors
from tests.support.rotation import slow_when
from tests.support.tiny import EOS, edit_json, random_ids

CLASSIFIER = "AutoModelForSequenceClassification"


def assert_close(actual, expected):
    torch.testing.assert_close(actual, torch.stack(expected), rtol=0, atol=1e-3)


@slow_when(lambda mode, kernels: kernels == "reference" and mode != "mean")
@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "pooling", "mode"),
    [
        ("bert", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ("bert", {"pooling_mode_mean_tokens": True}, "mean"),
        ("bert", {"pooling_mode": "lasttoken"}, "lasttoken"),
        ("xlm-roberta", {"pooling_mode": "mean"}, "mean"),
        ("roberta", {"pooling_mode": "cls"}, "cls"),
        ("qwen3", {"pooling_mode_lasttoken": True}, "lasttoken"),
        ("mistral", {"pooling_mode": "mean"}, "mean"),
        ("bert", {"pooling_mode_max_tokens": True}, "max"),
        ("bert", {"pooling_mode_mean_sqrt_len_tokens": True}, "root"),
        ("qwen3", {"pooling_mode_weightedmean_tokens": True}, "weighted"),
    ],
    ids=str,
)
def test_a_packed_batch_gets_the_vectors_of_its_texts_alone(tmp_path, model_type, pooling, mode, device, kernels):
    model, tokenizer = save_pooling(tmp_path, model_type, max_position_embeddings=160)
    save_modules(tmp_path, pooling)
    with open_engine(tmp_path, device=device, kernels=kernels, chunked_prefill_size=160) as engine:
        replies = engine.encode(TEXTS * 3)
    assert_close(vectors(replies), [pooled(model, tokenizer.encode(text), mode) for text in TEXTS * 3])


def test_encode_gives_an_array_on_request(tmp_path):
    model, tokenizer = save_pooling(tmp_path, "bert", max_position_embeddings=200)
    expected = normalize(torch.stack([pooled(model, tokenizer.encode(text), "mean") for text in TEXTS]))
    with open_engine(tmp_path) as engine:
        assert_close(torch.from_numpy(engine.encode(TEXTS, convert_to_numpy=True)), [*expected])
        assert_close(torch.from_numpy(engine.encode(TEXTS[1], convert_to_numpy=True))[None], [expected[1]])


@pytest.mark.parametrize("device", DEVICES)
def test_the_error_in_bfloat16_is_at_most_one_and_a_half_times_that_of_transformers(tmp_path, device):
    model, _ = save_pooling(tmp_path, "bert", max_position_embeddings=200)
    save_modules(tmp_path, {"pooling_mode": "mean"})
    inputs = [random_ids(3 + 9 * seed, seed) for seed in range(20)]
    rounded = type(model).from_pretrained(tmp_path, dtype="bfloat16").to(device)
    exact, theirs = (torch.stack([pooled(each, ids, "mean") for ids in inputs]) for each in (model, rounded))
    with open_engine(tmp_path, device=device, dtype="bfloat16") as engine:
        assert (vectors(engine.encode(input_ids=inputs)) - exact).norm() <= 1.5 * (theirs - exact).norm()


@pytest.mark.parametrize("mode", ["mean", "max", "mean_sqrt_len_tokens", "weightedmean"])
def test_on_a_cpu_a_vector_has_the_same_bits_in_any_batch_and_in_a_replay(tmp_path, mode):
    save_pooling(tmp_path, "xlm-roberta", max_position_embeddings=200)
    save_modules(tmp_path, {"pooling_mode": mode})
    texts = [*TEXTS, "two", "six", "ten"]
    with open_engine(tmp_path) as engine:
        assert torch.equal(vectors(engine.encode(texts)), vectors([engine.encode(text) for text in texts]))


@pytest.mark.parametrize("file_adds_it", [False, True])
def test_add_eos_token_ends_a_text_with_one_eos_whatever_the_tokenizers_file_does(tmp_path, file_adds_it):
    model, tokenizer = save_pooling(tmp_path, "qwen2", max_position_embeddings=50)
    if not file_adds_it:
        edit_json(tmp_path / "tokenizer.json", post_processor=None)
    edit_json(tmp_path / "tokenizer_config.json", add_eos_token=True, eos_token={"content": "</s>"})
    with open_engine(tmp_path) as engine:
        actual = vectors(engine.encode(TEXTS, truncate=True))
    inputs = [[*tokenizer.encode(text)[not file_adds_it : -1][:49], EOS] for text in TEXTS]
    assert_close(actual, [normalize(pooled(model, ids, "lasttoken"), dim=0) for ids in inputs])


def test_dense_normalize_lower_case_and_a_default_prompt_follow_the_files(tmp_path):
    (model, tokenizer), dense = save_pooling(tmp_path, "bert"), torch.nn.Linear(72, 21).requires_grad_(False)
    save_modules(tmp_path, {"pooling_mode": "mean"}, dense, normalizes=True, do_lower_case=True, max_seq_length=99)
    about = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(about))
    with open_engine(tmp_path) as engine:
        assert engine.get_server_info()["context_length"] == 99
        actual = vectors(engine.encode(["One TWO"]))
    assert_close(actual, [normalize(dense(pooled(model, tokenizer.encode("q: one two"), "mean")).tanh(), dim=0)])


@pytest.mark.parametrize(
    ("pooling", "named"),
    [
        ({"pooling_mode": "median"}, "median"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, "cls.mean"),
    ],
)
def test_another_pooling_is_refused_by_name(tmp_path, pooling, named):
    save_pooling(tmp_path, "bert")
    save_modules(tmp_path, pooling)
    with pytest.raises(StartupError, match=named):
        open_engine(tmp_path)


def test_robertas_positions_start_after_the_padding_id_and_skip_it(tmp_path):
    model, _ = save_pooling(tmp_path, "xlm-roberta", max_position_embeddings=66)
    inputs = [[5, 1, 1, 7, 9], random_ids(64), [1, 8]]
    with open_engine(tmp_path) as engine:
        first = vectors(engine.encode(input_ids=inputs))
        assert all(engine.encode(input_ids=inputs[0])["embedding"] == first[0].tolist() for _ in range(100))
        with pytest.raises(RequestError, match="64 tokens, but input_ids has 65"):
            engine.encode(input_ids=random_ids(65))
    assert_close(first, [normalize(pooled(model, ids, "mean"), dim=0) for ids in inputs])


def test_truncation_is_on_request_and_keeps_the_special_tokens(tmp_path):
    model, tokenizer = save_pooling(tmp_path, "bert", max_position_embeddings=50)
    save_modules(tmp_path, {"pooling_mode": "lasttoken"})
    with open_engine(tmp_path) as engine:
        with pytest.raises(RequestError, match="truncate"):
            engine.encode("x" * 58)
        replies = [
            engine.encode("x" * 58, truncate=True),
            engine.encode(input_ids=tokenizer.encode("x" * 58), truncate=True),
        ]
    assert_close(
        vectors(replies), [pooled(model, tokenizer.encode("x" * 58, truncation=True, max_length=50), "lasttoken")] * 2
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_decoder_embeds_by_its_last_token_through_chunks_and_cache_hits(tmp_path, device):
    model, _ = save_pooling(tmp_path, "qwen2", "AutoModelForCausalLM")
    inputs = [random_ids(48) + random_ids(20 * seed, seed) for seed in range(1, 7)]
    with open_engine(
        tmp_path, device=device, is_embedding=True, chunked_prefill_size=23, max_total_tokens=256
    ) as engine:
        replies = engine.encode(input_ids=inputs)
        assert load_of(engine)["cached_tokens"]
        with pytest.raises(RequestError, match="generates no text"):
            engine.generate("a")
    assert_close(vectors(replies), [normalize(pooled(model.model, ids, "lasttoken"), dim=0) for ids in inputs])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "llama", "qwen2", "gemma2"])
def test_a_classifier_gives_the_logits_of_transformers(tmp_path, model_type, device):
    model, tokenizer = save_pooling(
        tmp_path,
        model_type,
        CLASSIFIER,
        num_labels=3,
        max_position_embeddings=200,
        **({"head_dim": 20} if model_type == "gemma2" else {}),
    )
    expected = [run_alone(model, tokenizer.encode(f"Q{text}")).logits[0] for text in TEXTS]
    with open_engine(tmp_path, device=device) as engine:
        assert_close(vectors(engine.encode([f"Q{text}" for text in TEXTS])), expected)
        assert_close(
            torch.tensor(engine.score("Q", TEXTS, apply_softmax=True).scores), [each.softmax(0) for each in expected]
        )


@pytest.mark.parametrize("device", DEVICES)
def test_a_heads_scores_are_not_rounded_to_16_bits(tmp_path, device):
    """Beside such a bias, bfloat16 has steps of 4."""
    model, tokenizer = save_pooling(tmp_path, "bert", CLASSIFIER, num_labels=3, max_position_embeddings=200)
    model.classifier.bias.data.fill_(512)
    model.save_pretrained(tmp_path)
    kernels = "reference" if device == "cpu" else "auto"  # which have activations of 16 bits
    with open_engine(tmp_path, device=device, dtype="bfloat16", kernels=kernels) as engine:
        actual = vectors(engine.encode(TEXTS))
    expected = torch.cat([run_alone(model, tokenizer.encode(text)).logits for text in TEXTS])
    assert (actual - expected).abs().max() < (expected.bfloat16() - expected).abs().max() / 10


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("model_type", "types"), [("bert", 2), ("xlm-roberta", 1)])
def test_a_cross_encoder_scores_pairs_as_transformers_does(tmp_path, model_type, types, device):
    sizes = {"num_labels": 1, "type_vocab_size": types, "max_position_embeddings": 200}
    model, tokenizer = save_pooling(tmp_path, model_type, CLASSIFIER, **sizes)
    encoded = [
        tokenizer("which?", text, return_token_type_ids=types > 1, return_attention_mask=False) for text in TEXTS
    ]
    with open_engine(tmp_path, device=device) as engine:
        replies = engine.rerank([["which?", text] for text in TEXTS])
    assert_close(vectors(replies), [run_alone(model, each.pop("input_ids"), **each).logits[0, 0] for each in encoded])


@pytest.mark.parametrize(
    "said",
    [{"is_causal": False}, *({"auto_map": {"AutoModel": f"{repo}modeling_qwen.Qwen2Model"}} for repo in ("", "a/b--"))],
    ids=str,
)
def test_a_decoder_is_bidirectional_if_its_config_says_so(tmp_path, said):
    model, tokenizer = save_pooling(tmp_path, "qwen2", max_position_embeddings=200)
    edit_json(tmp_path / "config.json", **said)
    with open_engine(tmp_path) as engine:
        actual = vectors(engine.encode(TEXTS))
    unmasked = (
        model(torch.tensor([ids]), attention_mask=torch.zeros(1, 1, len(ids), len(ids)))
        for ids in map(tokenizer.encode, TEXTS)
    )
    assert_close(actual, [normalize(each.last_hidden_state[0, -1].detach(), dim=0) for each in unmasked])


@pytest.mark.parametrize(("model_type", "flags"), [("llama", {}), ("mistral", {"is_embedding": True})])
def test_bidirectional_attention_is_refused_with_generation_or_a_window(tmp_path, model_type, flags):
    save_pooling(tmp_path, model_type, "AutoModelForCausalLM", sliding_window=9)
    with pytest.raises(StartupError, match="bidirectional attention"):
        open_engine(tmp_path, json_model_override_args={"is_causal": False}, **flags)


def test_a_reward_model_that_pads_with_its_eos_scores_the_token_before_it(tmp_path):
    model, tokenizer = save_pooling(tmp_path, "llama", CLASSIFIER, pad_token_id=EOS)
    with open_engine(tmp_path) as engine:
        assert_close(vectors(engine.encode(["one two"])), [run_alone(model, tokenizer.encode("one two")).logits[0]])


def test_the_reward_head_of_qwen_has_two_layers(tmp_path):
    model, tokenizer = save_pooling(tmp_path, "qwen2", CLASSIFIER)
    head = torch.nn.Sequential(torch.nn.Linear(72, 72), torch.nn.ReLU(), torch.nn.Linear(72, 1)).requires_grad_(False)
    tensors = {f"score.{name}": each for name, each in head.state_dict().items()}
    edit_tensors(tmp_path / "model.safetensors", lambda all: (all.pop("score.weight"), all.update(tensors)))
    edit_json(tmp_path / "config.json", architectures=["Qwen2ForRewardModel"])
    with open_engine(tmp_path) as engine:
        actual = vectors(engine.encode(TEXTS))
    assert_close(actual, [head(pooled(model.model, tokenizer.encode(text), "lasttoken")) for text in TEXTS])


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"chunked_prefill_size": 100}, "at least 200"), ({"speculative_algorithm": "NGRAM"}, "drafts")],
)
def test_flags_that_an_encoder_cannot_honour_are_refused(tmp_path, flags, message):
    save_pooling(tmp_path, "bert", max_position_embeddings=200)
    with pytest.raises(StartupError, match=message):
        open_engine(tmp_path, **flags)
