"""Server arguments: spellings, warnings, errors and --config files."""

import subprocess
import sys
from unittest.mock import Mock

import huggingface_hub.errors
import pytest

from headrace import StartupError
from headrace.cli import main
from headrace.launch.args.resolve import resolve_flags
from tests.support.engines import open_engine


@pytest.fixture
def flags_of(monkeypatch):
    def parse(line):
        parsed = []
        monkeypatch.setattr(main, "_serve", lambda values: parsed.append(resolve_flags(values)))
        main.main(["serve", *line.split()])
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


@pytest.mark.parametrize("line", ["bench m --runs 0", "chat m --seed x", "batch in -o out --concurrency x"])
def test_a_bad_value_of_a_commands_own_option_is_a_usage_error(capsys, line):
    with pytest.raises(SystemExit) as ending:
        main.main(line.split())
    assert ending.value.code == 2 and f"{line.split()[-2]} cannot be" in capsys.readouterr().err


def test_preferred_sampling_params_can_ban_a_token_as_json_dumps_spells_it():
    flags = resolve_flags({"model": "m", "preferred_sampling_params": '{"logit_bias": {"1": -Infinity}}'})
    assert flags.preferred_sampling_params == {"logit_bias": {"1": float("-inf")}}


def test_numbers_are_read_as_python_spells_them(flags_of):
    flags = flags_of("m --mem-fraction-static .5 --max-total-tokens 4_096 --watchdog-timeout 1e3")
    assert (flags.mem_fraction_static, flags.max_total_tokens, flags.watchdog_timeout) == (0.5, 4096, 1000)


@pytest.mark.parametrize("collection", [str, lambda one: (one,), lambda one: {one}])
def test_each_item_of_a_list_flag_is_checked_however_it_is_given(collection):
    with pytest.raises(StartupError, match="--allowed-origins cannot be 'nowhere': it is not an origin"):
        resolve_flags({"model": "m", "allowed_origins": collection("nowhere")})


def test_a_list_flag_that_is_repeated_loses_no_value(flags_of):
    assert flags_of("m --lora-paths a=x b=y --lora-paths c=z").lora_paths == ["a=x", "b=y", "c=z"]


def test_two_spellings_of_a_flag_must_agree():
    assert resolve_flags({"model": "m", "model_path": "m"}).model_path == "m"
    with pytest.raises(StartupError, match="--model-path is given twice"):
        resolve_flags({"model": "m", "model_path": "other"})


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


def test_an_algorithm_that_only_sglang_has_warns_and_runs_without(flags_of, caplog):
    flags = flags_of("m --speculative-algorithm DFLASH --speculative-draft-model-path head")
    [warning] = caplog.messages
    assert flags.speculative_num_draft_tokens is None and "runs without speculation" in warning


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
        ("m --dtype bfloat61", "--dtype cannot be 'bfloat61'.* Did you mean bfloat16"),
        ("m --kv-cache-dtype fp8_e5m2", "it is one of auto, fp8_e4m3"),
        ("m --allowed-hosts https://example.com", "is not a host's name"),
        ("m --api-key=", "--api-key cannot be that"),
        ("m --allowed-origins https://example.com/", "is not an origin"),
        ("m --tokenizer-mode slow", "--tokenizer-mode slow is not supported"),
        ("m --config nowhere.yaml", "Cannot read nowhere.yaml"),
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


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m --context-lenght 8", "There is no flag --context-lenght. Did you mean --context-length?"),
        ("serve m --max_total_tokens 8", "Did you mean --max-total-tokens?"),
        ("serve m -tp 2", "Did you mean --tp?"),
        ("serve m --api-kee SECRET", "Did you mean --api-key?"),
        ("serve m --api-kee=SECRET", "Did you mean --api-key?"),
        ("serve m --a=SECRET", "ambiguous option: --a could match"),
        ("serve m --api-key half SECRET", "belong to no flag"),
        ("route --polcy round_robin", "Did you mean --policy?"),
        ("route http://127.0.0.1:1 --policy round_robbin", "Did you mean round_robin?"),
        ("srve m", "Did you mean serve?"),
    ],
)
def test_a_typo_gets_a_suggestion_in_one_line_that_shows_no_value(capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        main.main(line.split())
    [said] = capsys.readouterr().err.splitlines()
    assert message in said and "SECRET" not in said


def test_help_is_grouped_and_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "headrace", "serve", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "\nSpeculative decoding:\n  --speculative-algorithm" in finished.stdout
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "msgspec" in imported and imported.isdisjoint({"torch", "fastapi", "pydantic", "numpy", "tokenizers"})


CONFIG = """\
# SGLang's spellings, and ours
model-path: modèle

tensor-parallel-size: 1
max_total_tokens: 32k
port: 8000
revision: 1.10
api-key: 007
enable-metrics: true
disable-radix-cache: false
context-length: null
allowed-origins: https://example.com
lora-paths: [a=one, b=two]
preferred-sampling-params: {temperature: 5e-1}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_equals_its_command_line_however_it_was_saved(flags_of, tmp_path, encoding, newline):
    (path := tmp_path / "flags.yaml").write_text(CONFIG, encoding, newline=newline)
    expected = flags_of(
        "modèle --max-total-tokens 32000 --port 9000 --revision 1.10 --api-key 007 --enable-metrics --lora-paths a=one "
        'b=two --allowed-origins https://example.com --preferred-sampling-params {"temperature":0.5}'
    )
    assert flags_of(f"--port 9000 --config {path}") == resolve_flags({"config": path, "port": 9000}) == expected
    assert flags_of(f"other --config {path}").model_path == "other"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tp: 1\ntp-size: 2", "Line 2 of .* sets tp-size a second time"),
        ('port: 1\napi-key: "SECRET', "Line 2 of .* cannot be read"),
        ("api-key: [SECRET]", "--api-key cannot be that"),
        ("api-kee: SECRET", "Did you mean api_key"),
        ("api-key:", "gives api-key no value"),
        ("api-key: #SECRET", "gives api-key no value"),
        ("api-key: *SECRET", "undefined alias"),
        ("lora-paths: [!!set {a}]", "not text, a number"),
        ("- port", "must look like `flag: value`"),
        ("config: other.yaml", "Only one is read"),
        ("port: [!!python/name:os.getcwd '']", "cannot be read"),
        ("port: \x00", "is not YAML"),
    ],
)
def test_a_bad_config_file_ends_in_one_line_that_shows_no_key(flags_of, tmp_path, text, message):
    (path := tmp_path / "flags.yaml").write_text(text)
    with pytest.raises(SystemExit, match=message) as ending:
        flags_of(f"m --config {path}")
    assert "SECRET" not in str(ending.value) and "\n" not in str(ending.value)


def test_a_gated_model_ends_in_one_line(monkeypatch):
    def refuse(*_, **__):
        raise huggingface_hub.errors.GatedRepoError("401", response=Mock(headers={}))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(StartupError, match=r"^org/model is gated\. .*hf auth login`\.$"):
        open_engine("org/model")


def test_a_misspelled_keyword_gets_a_suggestion():
    with pytest.raises(StartupError, match="Did you mean context_length"):
        resolve_flags({"model_path": "m", "context_lenght": 1})


@pytest.mark.parametrize("device", ["nonsense", "cuda:99", "xpu"])
def test_a_device_that_is_not_there_is_refused(tiny_llama, device):
    with pytest.raises(StartupError, match=f"--device {device} cannot be used"):
        open_engine(tiny_llama, device=device)
