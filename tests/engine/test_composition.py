"""Feature composition: under any mix of features, a request gets what it would get alone."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

from tests.engine.processors import Checksum
from tests.kv_cache.support import evict_device_pages
from tests.speculative.heads import CASES
from tests.support.engines import load_of, open_engine, wait_until
from tests.support.lora import save_full_adapter
from tests.support.moe import SPARSE
from tests.support.rotation import rotate, slow_except, slow_when
from tests.support.tiny import random_ids, save_tiny

pytestmark = pytest.mark.usefixtures("results_arrive_late")

REGEX = r"((one|two) ){25,35}[0-9]{3}"
SHARED = random_ids(48, seed=99)
PROMPTS = [SHARED + random_ids(3 + 2 * index, seed=index) * 2 for index in range(10)]
# Biased towards a few tokens, the model repeats itself, and so some drafts are right and some wrong.
FEW_TOKENS = {"logit_bias": {97: 6.0, 98: 5.0}}
SAMPLING = [
    {"temperature": 0, "regex": REGEX},
    {"temperature": 0.8, "regex": REGEX, "top_p": 0.95},
    {
        "temperature": 0,
        **FEW_TOKENS,
        "frequency_penalty": 0.05,
        "repetition_penalty": 1.05,
        "custom_params": {"strength": 1},
    },
    {"temperature": 1.0, **FEW_TOKENS, "top_k": 5, "min_new_tokens": 90, "stop_token_ids": [98]},
    {"temperature": 0.7, **FEW_TOKENS, "min_p": 0.02, "stop": "bbab"},
]
REQUESTS = [{"max_new_tokens": 140, "sampling_seed": index, **SAMPLING[index % 5]} for index in range(len(PROMPTS))]
SCORING = {"return_logprob": True, "top_logprobs_num": 2}
OPTIONS = {
    "logprob_start_len": [-1, 40] * 5,
    "custom_logit_processor": [None, None, "checksum", None, None] * 2,
    "priority": [0, 1, 0, 2, 0] * 2,
}
ADAPTERS = ["a", "b", None, "c", "a"] * 2

PLAIN = {
    "logits_processors": {"checksum": Checksum},
    "enable_priority_scheduling": True,
    "disable_radix_cache": True,
    "disable_overlap_schedule": True,
    "disable_cuda_graph": True,
}
FEATURES = {
    "drafts": {"speculative_algorithm": "NGRAM"},
    "chunks": {"chunked_prefill_size": 23},
    "cache": {"disable_radix_cache": False},
    "preemption": {"max_total_tokens": 272},
    "overlap": {"disable_overlap_schedule": False, "disable_cuda_graph": False},
    "lpm": {"schedule_policy": "lpm", "max_running_requests": 3},
    "host": {
        "disable_radix_cache": False,
        "enable_hierarchical_cache": True,
        "max_total_tokens": 272,
        "hicache_ratio": 3,
    },
}
SETTINGS = [
    pytest.param({"device": "cpu", "enable_deterministic_inference": True}, id="cpu"),
    pytest.param({"device": "cuda"}, id="cuda", marks=pytest.mark.gpu),
    pytest.param(
        {"device": "cuda", "dtype": "bfloat16", "enable_deterministic_inference": True},
        id="cuda-deterministic",
        marks=pytest.mark.gpu,
    ),
]
MODELS = {
    "window": ("mistral", {"sliding_window": 100}),
    "mixed-windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 1}),
    "mla-moe": SPARSE["deepseek-v3.2"],
    "compressed-hyper": SPARSE["deepseek-v4"],
    "chunked-moe": (SPARSE["llama4"][0], SPARSE["llama4"][1] | {"attention_chunk_size": 100}),
}
DRAFTERS = ["standalone", "eagle", "eagle3-window", "deepseek-v3", "qwen3-next"]
# Rounding to 8 bits would turn a last-bit difference into a large one, so these join only where results are exact.
SMALLER = {
    "mla-moe": {"kv_cache_dtype": "fp8_e4m3"},
    "compressed-hyper": {"kv_cache_dtype": "fp8_e4m3", "quantization": "fp8"},
    "chunked-moe": {"quantization": "int4"},
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("composition") / request.param
    model_type, config = MODELS[request.param]
    save_tiny(path, model_type, **config)
    return path


@pytest.fixture(scope="module", params=SETTINGS)
def setting(request, folder):
    exact = request.param.get("enable_deterministic_inference")
    return request.param | (SMALLER.get(folder.name, {}) if exact else {})


@pytest.fixture(scope="module")
def alone(folder, setting):
    return run_alone(folder, setting)


def quick_on(*models):
    return slow_when(lambda folder: folder not in models)


def options_for(setting):
    return OPTIONS | ({"lora_path": ADAPTERS} if "lora_paths" in setting else {})


def with_adapters(folder, setting, tmp_path):
    """There are more adapters than LoRA slots."""
    paths = {name: save_full_adapter(folder, tmp_path / name, seed) for seed, name in enumerate("abc")}
    return setting | {"lora_paths": paths, "max_device_loras": 2}


def run_alone(folder, setting):
    with open_engine(folder, **setting, **PLAIN) as engine:
        options = [
            {name: values[index] for name, values in options_for(setting).items()} for index in range(len(PROMPTS))
        ]
        return [
            engine.generate(input_ids=prompt, sampling_params=sampling, **SCORING, **own)
            for prompt, sampling, own in zip(PROMPTS, REQUESTS, options, strict=True)
        ]


def run_together(folder, setting, features):
    flags = {name: value for feature in features for name, value in FEATURES[feature].items()}
    with open_engine(folder, **setting, **PLAIN | flags) as engine:
        engine.generate("a", {"regex": REGEX, "max_new_tokens": 1})  # with it compiled, all requests arrive at once
        replies = engine.generate(input_ids=PROMPTS, sampling_params=REQUESTS, **SCORING, **options_for(setting))
        return replies, load_of(engine)


def logprobs(reply):
    meta = reply["meta_info"]
    top = [entry for row in meta["input_top_logprobs"][1:] + meta["output_top_logprobs"] for entry in row]
    return [entry[0] for entry in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"] + top]


def assert_same(together, alone, setting):
    for actual, expected in zip(together, alone, strict=True):
        assert actual["output_ids"] == expected["output_ids"]
        assert actual["text"] == expected["text"]
        for name in ("finish_reason", "prompt_tokens", "completion_tokens"):
            assert actual["meta_info"][name] == expected["meta_info"][name]
        if setting.get("enable_deterministic_inference"):
            assert logprobs(actual) == logprobs(expected)
        else:
            assert logprobs(actual) == pytest.approx(logprobs(expected), rel=0, abs=1e-4)


@slow_when(lambda folder: folder == "window")
def test_drafts_grammars_windows_chunks_cache_hits_preemption_and_overlap_work_together(folder, setting, alone):
    together, load = run_together(folder, setting, ["drafts", "chunks", "cache", "preemption", "overlap"])

    assert_same(together, alone, setting)
    assert 0 < load["accepted_drafts"] < load["drafted_tokens"]
    # A request that a stop string has ended can still be preempted, before the engine hears of that.
    assert load["preemptions"] >= sum(reply["meta_info"]["num_retractions"] for reply in together) > 0
    assert any(reply["meta_info"]["cached_tokens"] for reply in together)
    finished = [
        reply for reply in together[0::5] + together[1::5] if reply["meta_info"]["finish_reason"]["type"] == "stop"
    ]
    assert finished and all(re.fullmatch(REGEX, reply["text"]) for reply in finished)


@quick_on("mixed-windows")
def test_the_hierarchical_cache_works_with_all_other_features(folder, setting, alone):
    flags = {name: value for feature in FEATURES.values() for name, value in feature.items()} | {"hicache_ratio": 20}
    with open_engine(folder, **setting, **PLAIN | flags) as engine:
        engine.generate(None, {"max_new_tokens": 1}, PROMPTS)
        evict_device_pages(engine)
        together = engine.generate(None, REQUESTS, PROMPTS, **SCORING, **OPTIONS)
    assert_same(together, alone, setting)
    assert any(reply["meta_info"]["cached_tokens_details"]["host"] for reply in together)


@rotate("pair")
@slow_when(lambda folder, pair: folder in ("window", "compressed-hyper") or "host" in pair or "drafts" not in pair)
@pytest.mark.parametrize("pair", list(combinations(FEATURES, 2)), ids="+".join)
def test_any_two_features_leave_the_answers_unchanged(folder, setting, alone, pair):
    together, _ = run_together(folder, setting, pair)
    assert_same(together, alone, setting)


@pytest.mark.parametrize("own_setting", SETTINGS)
@pytest.mark.parametrize("drafter", slow_except(DRAFTERS, "eagle3-window"))
def test_each_draft_model_works_with_all_else_at_once(tmp_path, own_setting, drafter):
    drafting = own_setting | CASES[drafter](tmp_path).flags | {"speculative_num_steps": 3}
    together, load = run_together(tmp_path, drafting, ["chunks", "cache", "preemption", "overlap", "host"])

    assert_same(together, run_alone(tmp_path, own_setting), own_setting)
    assert 0 < load["accepted_drafts"] < load["drafted_tokens"] and load["preemptions"] > 0


@quick_on("compressed-hyper")
def test_pauses_releases_and_updates_to_the_same_weights_leave_the_answers_unchanged(
    folder, setting, alone, forward_hook
):
    features = ["drafts", "chunks", "cache", "preemption", "overlap", "host"]
    flags = {name: value for feature in features for name, value in FEATURES[feature].items()}
    with open_engine(folder, **setting, **PLAIN | flags) as engine, ThreadPoolExecutor() as threads:
        forward_hook.delay = 0.001
        together = threads.submit(engine.generate, input_ids=PROMPTS, sampling_params=REQUESTS, **SCORING, **OPTIONS)
        for mode in ("retract", "in_place", "retract"):
            wait_until(lambda steps=forward_hook.steps: forward_hook.steps > steps + 5)
            engine.pause_generation(mode)
            if mode == "retract":
                engine.release_memory_occupation()
                engine.resume_memory_occupation()
            done, _, paused = engine.update_weights_from_disk(folder)
            assert done and paused
            engine.continue_generation()
        forward_hook.delay = 0
        assert_same(together.result(), alone, setting)


@pytest.fixture(scope="module")
def adapted(folder, setting, tmp_path_factory):
    own_setting = with_adapters(folder, setting, tmp_path_factory.mktemp("adapters"))
    return own_setting, run_alone(folder, own_setting)


@quick_on("mla-moe")
@pytest.mark.parametrize(
    "features",
    [pytest.param(FEATURES, id="all"), *(pytest.param([name], id=name, marks=pytest.mark.slow) for name in FEATURES)],
)
def test_adapters_work_with_each_feature_and_with_all_at_once(folder, alone, adapted, features):
    own_setting, adapted_alone = adapted
    together, _ = run_together(folder, own_setting, features)

    assert_same(together, adapted_alone, own_setting)
    changed = [logprobs(one) != logprobs(other) for one, other in zip(together, alone, strict=True)]
    assert all(differs for differs, name in zip(changed, ADAPTERS, strict=True) if name)
    assert own_setting["device"] != "cpu" or changed == [name is not None for name in ADAPTERS]


@pytest.mark.slow
@pytest.mark.parametrize("own_setting", SETTINGS)
@pytest.mark.parametrize("drafter", ["standalone", "eagle3-window", "qwen3-next"])
def test_a_draft_model_leaves_the_answers_of_adapters_unchanged(tmp_path, own_setting, drafter):
    flags = CASES[drafter](tmp_path).flags
    own_setting = with_adapters(tmp_path, own_setting, tmp_path)
    together, load = run_together(tmp_path, own_setting | flags, ["chunks", "cache", "preemption", "overlap"])

    assert_same(together, run_alone(tmp_path, own_setting), own_setting)
    assert load["drafted_tokens"] > 0


@quick_on("mixed-windows")
def test_captured_sampling_gives_the_tokens_of_eager_sampling(folder, setting):
    sampling = [
        {"max_new_tokens": 20 + seed, "temperature": seed % 2, "top_k": 9, "sampling_seed": seed} for seed in range(10)
    ]
    sampling[3]["regex"] = sampling[4]["regex"] = REGEX
    with open_engine(folder, **setting, chunked_prefill_size=23) as engine:
        plain, scored = (engine.generate(None, sampling, PROMPTS, return_logprob=asked) for asked in (False, True))
    assert [reply["output_ids"] for reply in plain] == [reply["output_ids"] for reply in scored]
