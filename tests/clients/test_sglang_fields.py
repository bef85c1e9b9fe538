"""Every field of SGLang's requests is honoured, refused or harmless, and passes at its default.

The types are read from their source, since importing them takes SGLang's whole server.
"""

import ast
from contextlib import suppress

import pytest

from headrace.frontend.pooling.embed import EncodeRequest
from headrace.frontend.protocol.fields import SamplingFields, parse
from headrace.frontend.protocol.generate import GenerateRequest
from headrace.launch.calls import parse_call
from headrace.server.openai.common import StreamOptions
from tests.server.samples import LEAST
from tests.support.request_fields import BODIES, ignored

pytestmark = pytest.mark.slow

OPENAI, NATIVE = "entrypoints/openai/protocol.py", "managers/io_struct.py"
TYPES = {
    "/v1/completions": (OPENAI, "CompletionRequest"),
    "/v1/chat/completions": (OPENAI, "ChatCompletionRequest"),
    "/v1/embeddings": (OPENAI, "EmbeddingRequest"),
    "/v1/classify": (OPENAI, "ClassifyRequest"),
    "/v1/rerank": (OPENAI, "V1RerankReqInput"),
    "/v1/score": (OPENAI, "ScoringRequest"),
    "/tokenize": (OPENAI, "TokenizeRequest"),
    "/detokenize": (OPENAI, "DetokenizeRequest"),
    "/generate": (NATIVE, "GenerateReqInput"),
    "/encode": (NATIVE, "EmbeddingReqInput"),
    "/load_lora_adapter": (NATIVE, "LoadLoRAAdapterReqInput"),
    "/unload_lora_adapter": (NATIVE, "UnloadLoRAAdapterReqInput"),
}
REQUIRED = LEAST | {
    "/load_lora_adapter": {"lora_name": "a", "lora_path": "b"},
    "/unload_lora_adapter": {"lora_name": "a"},
}
UNREAD = {  # by SGLang itself
    "/encode": {"sampling_params"},
    "/load_lora_adapter": {"rid", "lora_id"},
    "/unload_lora_adapter": {"rid", "lora_id"},
}
DERIVED = {"stop_strs", "stop_regex_strs", "stop_str_max_len", "stop_regex_max_len", "is_normalized"}  # after arrival


@pytest.fixture(scope="module")
def classes_of(installed_clients):
    def read(file):
        module = ast.parse((installed_clients / "sglang/srt" / file).read_text())
        return {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}

    return read


def literal(node):
    """A default, or None where it is computed."""
    if isinstance(node, ast.Call):
        node = next((keyword.value for keyword in node.keywords if keyword.arg == "default"), None)
    with suppress(ValueError):
        return ast.literal_eval(node)
    return None


def defaults(classes, name):
    fields = {}
    for base in map(ast.unparse, classes[name].bases):
        fields |= defaults(classes, base) if base in classes else {}
    declared = (node for node in classes[name].body if isinstance(node, ast.AnnAssign))
    return fields | {node.target.id: literal(node.value) for node in declared if not node.target.id.startswith("_")}


@pytest.mark.parametrize("path", TYPES)
def test_no_field_of_a_request_is_ignored_and_each_passes_at_its_default(classes_of, path):
    file, name = TYPES[path]
    fields = defaults(classes_of(file), name)
    assert fields.keys() >= REQUIRED[path].keys()
    assert ignored(BODIES[path], fields) == UNREAD.get(path, set())
    parse(BODIES[path], fields | REQUIRED[path])


def test_nor_is_one_of_sampling_params_or_stream_options(classes_of):
    sampling = defaults(classes_of("sampling/sampling_params.py"), "SamplingParams")
    assert ignored(SamplingFields, sampling) == DERIVED
    assert parse(SamplingFields, {name: sampling[name] for name in sampling.keys() - DERIVED}).max_new_tokens == 128
    options = defaults(classes_of(OPENAI), "StreamOptions")
    assert not ignored(StreamOptions, options) and not parse(StreamOptions, options).include_usage


@pytest.mark.parametrize(
    ("method", "kind"), [("generate", GenerateRequest), ("async_generate", GenerateRequest), ("encode", EncodeRequest)]
)
def test_engine_takes_each_keyword_of_sglangs_at_its_default(classes_of, method, kind):
    members = classes_of("entrypoints/engine.py")["Engine"].body
    signature = next(each.args for each in members if getattr(each, "name", None) == method)
    arguments = [*zip(signature.args[::-1], signature.defaults[::-1], strict=False)]
    arguments += zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
    keywords = {argument.arg: literal(default) for argument, default in arguments if argument.arg != "prompt"}
    assert "lora_path" in keywords and parse_call(kind, {"text": "a"}, keywords).text == "a"
