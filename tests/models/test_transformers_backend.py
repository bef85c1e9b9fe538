"""The Transformers backend: its outputs, and the models and flags that it refuses."""

import subprocess
import sys

import pytest
import transformers
from safetensors.torch import load_file, save_file

from headrace.errors import StartupError
from headrace.models.transformers_backend import HFModelBuilder
from tests.support.engines import DEVICES, full_logprobs, greedy, load_of, open_engine
from tests.support.moe import LATENT
from tests.support.tiny import VOCAB, edit_json, random_ids, reference_logprobs, save_tiny

FORCED = {"model_impl": "transformers"}
ARCHITECTURES = {
    "olmo2": ({}, {}),
    "gpt_neox": ({"rotary_pct": 0.5}, {}),
    "starcoder2": ({"sliding_window": 19}, {}),
    "phi": ({}, {}),
    "phimoe": ({"num_local_experts": 5, "sliding_window": 43}, {}),  # only its mask tells of the window
    "llama": ({}, FORCED),
    "gemma2": (
        {"head_dim": 20, "sliding_window": 27, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
        FORCED,
    ),
    "gpt_oss": ({"num_local_experts": 7, "head_dim": 20, "sliding_window": 27}, FORCED),  # sinks
    "deepseek_v3": (LATENT, FORCED),  # keys are longer than values
}
OWN_CODE = """
from pathlib import Path
from transformers import Olmo2ForCausalLM

Path({mark!r}).touch()

class OwnForCausalLM(Olmo2ForCausalLM):
    pass
"""


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("olmo2")
    save_tiny(folder, "olmo2")
    return folder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_chunked_prefill_and_decoding_give_transformers_logprobs(tmp_path, model_type, device):
    config, flags = ARCHITECTURES[model_type]
    model = save_tiny(tmp_path, model_type, **config)
    model.set_attn_implementation("eager")
    with open_engine(tmp_path, device=device, chunked_prefill_size=32, **flags) as engine:
        token_ids, logprobs = full_logprobs(engine, random_ids(75), 8, VOCAB)
    assert (logprobs - reference_logprobs(model, token_ids)[:-1]).abs().max() < 1e-3


@pytest.mark.parametrize("device", DEVICES)
def test_a_mix_of_features_gives_what_each_request_gets_alone(olmo, device):
    prompts = [random_ids(35) + random_ids(4, seed) * seed for seed in range(1, 7)]
    bias = {97: 6.0, 98: 5.0}  # the model then repeats itself, so some drafts are right
    sampling = [greedy(50, temperature=0.7 * (seed % 2), sampling_seed=seed, logit_bias=bias) for seed in range(6)]
    with open_engine(olmo, device=device, disable_radix_cache=True) as engine:
        alone = [
            engine.generate(None, each, ids, return_logprob=True) for ids, each in zip(prompts, sampling, strict=True)
        ]
    crowding = {"max_total_tokens": 256, "chunked_prefill_size": 24, "speculative_algorithm": "NGRAM"}
    with open_engine(olmo, device=device, **crowding) as engine:
        together = engine.generate(None, sampling, prompts, return_logprob=True)
        load = load_of(engine)
    assert 0 < load["accepted_drafts"] < load["drafted_tokens"]
    for evidence in ("cached_tokens", "num_retractions"):
        assert any(reply["meta_info"].get(evidence) for reply in together), evidence
    for one, other in zip(alone, together, strict=True):
        assert one["output_ids"] == other["output_ids"]
        ours, solo = ([entry[0] for entry in each["meta_info"]["output_token_logprobs"]] for each in (other, one))
        assert ours == pytest.approx(solo, abs=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_whose_tokens_mix_outside_attention_is_refused(olmo, monkeypatch, dtype):
    mlp = transformers.models.olmo2.modeling_olmo2.Olmo2MLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x.cumsum(1)))
    with pytest.raises(StartupError, match=r"Olmo2ForCausalLM .* in a packed batch its logprobs differ"):
        open_engine(olmo, dtype=dtype)


@pytest.mark.parametrize(
    ("model_type", "message"),
    [("mamba", r"MambaForCausalLM .* recurrent state"), ("bloom", r"BloomForCausalLM .* attention interface")],
)
def test_an_architecture_that_cannot_be_paged_is_refused_by_name(tmp_path, model_type, message):
    save_tiny(tmp_path, model_type)
    with pytest.raises(StartupError, match=message):
        open_engine(tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model_impl": "native"}, "Olmo2ForCausalLM is not supported. These are"),
        ({"model_impl": "sglang"}, "Olmo2ForCausalLM is not supported. These are"),
        ({"quantization": "int8"}, "no quantised weights"),
        ({"json_model_override_args": {"quantization_config": {"quant_method": "fp8"}}}, "no quantised weights"),
        ({"enable_deterministic_inference": True}, "--enable-deterministic-inference"),
        ({"is_embedding": True}, "only generates"),
        ({"json_model_override_args": {"intermediate_size": 10**11}}, "The weights need"),
    ],
)
def test_what_the_backend_cannot_do_is_refused_before_loading(olmo, monkeypatch, flags, message):
    monkeypatch.delattr(HFModelBuilder, "load")
    with pytest.raises(StartupError, match=message):
        open_engine(olmo, **flags)


def test_a_missing_tensor_is_not_left_random(tmp_path):
    save_tiny(tmp_path, "olmo2")
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if name != "model.norm.weight"}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"lacks tensors .* model\.norm\.weight"):
        open_engine(tmp_path)


def test_dummy_weights_follow_the_seed(olmo):
    def output(seed):
        with open_engine(olmo, load_format="dummy", random_seed=seed, dtype="bfloat16") as engine:
            return engine.generate(None, greedy(6), random_ids(9))["output_ids"]

    assert output(1) == output(1) != output(2)


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path):
    save_tiny(tmp_path, "olmo2")
    mark = tmp_path / "ran"
    (tmp_path / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    own = {"architectures": ["OwnForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.OwnForCausalLM"}}
    edit_json(tmp_path / "config.json", **own)
    with pytest.raises(StartupError, match="--trust-remote-code"):
        open_engine(tmp_path)
    assert not mark.exists()
    with pytest.MonkeyPatch.context() as patch:
        # Loading copies the code into a cache, and registers its class for the config.
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        patch.setattr(transformers.AutoModelForCausalLM._model_mapping, "_extra_content", {})
        with open_engine(tmp_path, trust_remote_code=True) as engine:
            assert len(engine.generate(None, greedy(3), random_ids(9))["output_ids"]) == 3
    assert mark.exists()


@pytest.mark.slow
def test_without_transformers_native_models_run_and_others_say_what_to_install(tiny_llama, olmo):
    script = (
        "import sys; sys.modules['transformers'] = None; import headrace\n"
        "for path in sys.argv[1:]: headrace.Engine(model_path=path, device='cpu').shutdown(); print('ran')"
    )
    result = subprocess.run([sys.executable, "-c", script, tiny_llama, olmo], capture_output=True, text=True)
    assert result.stdout == "ran\n"
    assert "pip install 'transformers" in result.stderr
