"""NaN isolation. One token's embedding is NaN, so a request with it has NaN in its KV, states, routing and logits."""

import asyncio
import math

import pytest
from safetensors.torch import load_file, save_file

from headrace import RequestError
from tests.support.engines import greedy, load_of, open_engine, wait_until
from tests.support.moe import SPARSE
from tests.support.pooling import save_pooling
from tests.support.recurrent import save_recurrent
from tests.support.tiny import random_ids, save_tiny

POISON = 266
SHARED = random_ids(40)
TIGHT = {"max_total_tokens": 256, "chunked_prefill_size": 64, "enable_deterministic_inference": True}
CASES = {
    "llama": ("llama", {}),
    "fp8": ("llama", {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3", "quantization": "fp8"}),
    "drafts": ("llama", {"speculative_algorithm": "NGRAM", "speculative_num_steps": 3}),
    "draft-model": ("llama", {"speculative_algorithm": "STANDALONE", "speculative_num_steps": 2}),
    **{family: (family, {}) for family in ("gpt-oss", "deepseek-v3.2", "deepseek-v4", "qwen3-next")},
}


def poison(folder):
    tensors = load_file(folder / "model.safetensors")
    (name,) = (
        name for name in tensors if name.endswith(("embed_tokens.weight", "embed.weight", "word_embeddings.weight"))
    )
    tensors[name][POISON] = math.nan
    for head in tensors.keys() & {"lm_head.weight", "head.weight"}:  # a tie goes to the lower id, so it is not sampled
        tensors[head][POISON] = tensors[head][0]
    save_file(tensors, folder / "model.safetensors")


def together(call, prompts):
    async def gather():
        return await asyncio.gather(*(call(input_ids=prompt) for prompt in prompts), return_exceptions=True)

    return asyncio.run(gather())


def assert_failed_for_nan(outcome):
    assert isinstance(outcome, RequestError) and outcome.status == 500 and "NaN" in str(outcome), outcome


@pytest.mark.parametrize("case", CASES)
def test_nan_fails_one_request_and_harms_neither_its_batch_nor_those_that_get_its_pages(tmp_path, device, case):
    family, flags = CASES[case]
    if family == "qwen3-next":
        save_recurrent(tmp_path)
    else:
        model_type, config = SPARSE.get(family, (family, {}))
        save_tiny(tmp_path, model_type, **config | {"tie_word_embeddings": False})
    poison(tmp_path)
    if case == "draft-model":
        flags = flags | {"speculative_draft_model_path": str(tmp_path)}
    sound = [random_ids(length, seed=length) for length in (3, 18, 35)]

    def ask(input_ids):
        return engine.async_generate(input_ids=input_ids, sampling_params=greedy(9), return_logprob=True)

    def scored(replies):
        return [reply["meta_info"]["output_token_logprobs"] for reply in replies]

    with open_engine(tmp_path, device=device, **TIGHT | flags) as engine:
        alone = scored(together(ask, [prompt])[0] for prompt in [*sound, SHARED])
        engine.flush_cache()
        first, failed, *others = together(ask, [sound[0], [*SHARED, POISON, 1, POISON], *sound[1:]])
        assert_failed_for_nan(failed)
        assert scored([first, *others, *together(ask, [SHARED])]) == alone

        for failed in together(ask, [[index, POISON] * 30 for index in range(8)]):  # these leave NaN in every page
            assert_failed_for_nan(failed)
        assert scored(together(ask, [*sound, SHARED])) == alone
        wait_until(lambda: load_of(engine)["used_tokens"] == 0)


def test_nan_in_the_middle_of_a_stream_ends_it_with_no_made_up_token(tmp_path, device):
    save_tiny(tmp_path)
    poison(tmp_path)
    with open_engine(tmp_path, device=device) as engine:
        stream = engine.generate(
            input_ids=SHARED, sampling_params={"logit_bias": {str(POISON): 100}, "top_p": 0.5}, stream=True
        )
        heard = []
        with pytest.raises(RequestError, match="NaN"):
            heard.extend(reply["output_ids"] for reply in stream)
        assert heard in ([], [[POISON]])  # the failure may overtake it
        with pytest.raises(RequestError, match="NaN"):
            engine.generate(input_ids=[POISON], sampling_params={"top_k": 3})  # sampled in a captured graph


def test_a_vector_of_nan_fails_its_input_alone(tmp_path, device):
    save_pooling(tmp_path, "bert")
    poison(tmp_path)
    with open_engine(tmp_path, device=device, chunked_prefill_size=1024, enable_deterministic_inference=True) as engine:
        (alone,) = together(engine.async_encode, [SHARED])
        failed, beside = together(engine.async_encode, [[1, POISON] * 25, SHARED])
        assert_failed_for_nan(failed)
        assert beside["embedding"] == together(engine.async_encode, [SHARED])[0]["embedding"] == alone["embedding"]
