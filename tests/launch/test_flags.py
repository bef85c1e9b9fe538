import pytest

from headrace import StartupError
from headrace.launch import cli
from headrace.launch.flags import resolve_flags
from tests.support.engines import open_engine


@pytest.fixture
def flags_of(monkeypatch):
    def parse(line):
        parsed = []
        monkeypatch.setattr(cli, "_serve", lambda values: parsed.append(resolve_flags(values)))
        cli.main(["serve", *line.split()])
        return parsed[0]

    return parse


def test_sglangs_spellings_prefixes_and_suffixes_are_understood(flags_of):
    flags = flags_of(
        "--model m --tp 1 --mem-frac 0.5 --context-len 32Ki --max-total-tokens 32k --cuda-graph-max-bs 8 "
        "--disable-cuda-graph --chunked-prefill-size -1 --speculative-algo ngram --kv-cache-dtype auto"
    )
    assert (flags.model_path, flags.mem_fraction_static, flags.context_length) == ("m", 0.5, 32768)
    assert (flags.max_total_tokens, flags.cuda_graph_max_bs_decode, flags.chunked_prefill_size) == (32000, 8, -1)
    assert flags.disable_decode_cuda_graph and flags.speculative_algorithm == "NGRAM"


def test_flags_that_only_tune_get_one_warning(flags_of, caplog):
    flags_of("m --attention-backend fa3 --enable-torch-compile")
    [warning] = caplog.messages
    assert "--attention-backend, --enable-torch-compile" in warning


def test_a_recipe_for_a_tree_of_drafts_warns_and_drafts_a_chain(flags_of, caplog):
    flags = flags_of(
        "m --speculative-algorithm EAGLE3 --speculative-draft-model-path head --speculative-num-steps 3 "
        "--speculative-eagle-topk 4 --speculative-num-draft-tokens 64"
    )
    [warning] = caplog.messages
    assert flags.speculative_num_draft_tokens == 4 and "drafts a chain" in warning


@pytest.mark.parametrize("flag", ["path head", "revision v2", "quantization int4"])
def test_a_drafters_flag_without_an_algorithm_gets_a_warning(flags_of, caplog, flag):
    flags_of(f"m --speculative-draft-model-{flag}")
    [warning] = caplog.messages
    assert "runs without speculation" in warning


def test_eagle_without_a_head_is_the_models_own_mtp_layer(flags_of):
    assert flags_of("m --speculative-algorithm EAGLE").speculative_algorithm == "NEXTN"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --tp 4 --ep 3", "--ep 3 does not divide --tp 4. These do: 1, 2, 4."),
        ("m --tp 4 --dp 3 --enable-dp-attention", "attention of 3 does not divide --tp 4"),
        ("m --tp 4 --moe-dense-tp-size 2", "must be 1, or the 4 ranks"),
        ("m --tp 2 --nnodes 2", "needs --dist-init-addr"),
        ("m --hicache-ratio 3", "no effect without --enable-hierarchical-cache"),
        ("m --model-impl other", "--model-impl cannot be"),
        ("m --max-lora-rank 8", "--max-lora-rank has no effect without --enable-lora"),
        ("m --dtype int8", "--dtype cannot be 'int8'"),
        ("m --port many", "--port cannot be 'many'"),
        ("m --mem-fraction-static nan", "--mem-fraction-static cannot be"),
        ("m --json-model-override-args [", "must be a JSON object"),
        ("m --speculative-algorithm GUESS", "GUESS is unknown"),
        ("m --speculative-algorithm EAGLE3", "needs a --speculative-draft-model-path"),
        ("m --speculative-algorithm NGRAM --speculative-draft-model-path other", "takes no"),
        ("m --speculative-algorithm NGRAM --speculative-draft-model-quantization int4", "quantization has no effect"),
        ("m --speculative-algorithm NGRAM --speculative-draft-model-revision v2", "revision has no effect"),
        ("m --speculative-algorithm EAGLE --speculative-draft-model-revision v2", "revision has no effect"),
        ("m --model other", "named twice"),
        ("", "Name a model"),
    ],
)
def test_a_bad_flag_ends_in_one_line(flags_of, line, message):
    with pytest.raises(SystemExit, match=message):
        flags_of(line)


def test_a_misspelled_keyword_gets_a_suggestion():
    with pytest.raises(StartupError, match="Did you mean context_length"):
        resolve_flags({"model_path": "m", "context_lenght": 1})


@pytest.mark.parametrize("device", ["nonsense", "cuda:99", "xpu"])
def test_a_device_that_is_not_there_is_refused(tiny_llama, device):
    with pytest.raises(StartupError, match=f"--device {device} cannot be used"):
        open_engine(tiny_llama, device=device)
