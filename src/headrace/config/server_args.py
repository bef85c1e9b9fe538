"""Server arguments, under SGLang's names. The command line and `Engine(**flags)` are both parsed into `Flags`."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from headrace.config.options import WITH_SUFFIX, About, Count, Parse, Positive, Section

SECRETS = ("api_key", "admin_api_key", "ssl_keyfile_password")
MAX_BUFFERED_BYTES = 512 << 20
DEFAULT_MM_LIMIT = 64  # of one modality in a prompt, unless --limit-mm-data-per-request says otherwise


def _host_name(text: str) -> str:
    if not re.fullmatch(r"\*|[\w-][\w.-]*(:\d+)?", text, re.ASCII):
        raise ValueError("it is not a host's name, which looks like llm.example.com")
    return text


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*A-Z]+", text):  # as a browser sends it
        raise ValueError("it is not an origin, which looks like https://example.com")
    return text


def _json_object(text: str, decode: Callable[[str], Any] = json.loads) -> dict[str, Any]:
    """Unlike msgspec, `json.loads` reads a logit bias of -Infinity."""
    try:
        return msgspec.convert(decode(text), dict)
    except (json.JSONDecodeError, msgspec.DecodeError) as error:
        raise ValueError(f"it must be a JSON object: {error}") from None


def _json_object_text(given: str | dict[str, Any]) -> str:
    text = given if isinstance(given, str) else json.dumps(given)
    _json_object(text, msgspec.json.decode)
    return text


def _by_name(given: str | list[Any]) -> dict[str, str]:
    """From one or more of NAME=VALUE."""
    entries = [given] if isinstance(given, str) else given
    return dict(str(entry).partition("=")[::2] for entry in entries)


def _lora_entries(given: Any) -> Any:
    """From Python, --lora-paths may also be a mapping of names to paths, and paths may be `Path` objects."""
    if isinstance(given, Mapping):
        given = [{"lora_name": name, "lora_path": path} for name, path in given.items()]
    return msgspec.to_builtins(given, enc_hook=str)


Dtype = Literal["auto", "bfloat16", "float16", "half", "float32", "float"]
ModelImpl = Literal["auto", "native", "sglang", "transformers"]
LogLevel = Annotated[Literal["debug", "info", "warning", "error", "critical"], Parse(str.lower)]
LogFormat = Literal["text", "json"]
Key = Annotated[str, Meta(min_length=1)]  # an empty one is most likely a variable that was not set
Port = Annotated[int, Meta(ge=0, le=65535)]
HostName = Annotated[str, Parse(_host_name)]
Origin = Annotated[str, Parse(_origin)]
JsonObject = Annotated[dict[str, Any], Parse(_json_object)]
JsonObjectText = Annotated[str, Parse(_json_object_text, str | dict)]
LoRAPaths = Annotated[list[str | dict[str, Any]], Parse(_lora_entries, object)]


class Flags(Struct, frozen=True, kw_only=True):
    model_path: Annotated[str, Section("The model"), About("a folder, or a model's id on the Hugging Face Hub")]
    tokenizer_path: Annotated[str | None, About("where the tokenizer is, if not with the model")] = None
    revision: Annotated[str | None, About("a branch, tag or commit on the Hub")] = None
    download_dir: Annotated[str | None, About("where downloads are cached")] = None
    load_format: Annotated[Literal["auto", "safetensors", "dummy"], About("dummy makes random weights")] = "auto"
    dtype: Annotated[Dtype, About("of the weights; auto follows the config, with float16 for float32")] = "auto"
    quantization: Annotated[
        str | None, About("fp8, int8, w8a8_int8 or int4 quantises at load; or name the checkpoint's own method")
    ] = None
    model_impl: Annotated[ModelImpl, About("native or Transformers backend; auto prefers native")] = "auto"
    context_length: Annotated[Count | None, About("the limit on prompt plus output; by default the model's")] = None
    json_model_override_args: Annotated[JsonObjectText, About("a JSON object to merge into config.json")] = "{}"
    trust_remote_code: Annotated[bool, About("let transformers run a checkpoint's own code")] = False
    is_embedding: Annotated[bool, About("serve a decoder as an embedding model, if its files do not say so")] = False
    skip_tokenizer_init: Annotated[bool, About("accept and return token ids only")] = False

    device: Annotated[
        str | None, Section("Device and memory"), About("any torch device; by default a GPU if there is one")
    ] = None
    base_gpu_id: Annotated[int, Meta(ge=0), About("which GPU to use")] = 0
    kernels: Annotated[Literal["auto", "reference"], About("reference uses plain torch ops, not our kernels")] = "auto"
    mem_fraction_static: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None, About("the share of the device's memory for weights and KV cache")
    ] = None
    kv_cache_dtype: Annotated[Literal["auto", "fp8_e4m3"], About("fp8_e4m3 halves the KV cache")] = "auto"
    max_total_tokens: Annotated[Count | None, About("the size of the KV cache, in tokens")] = None
    page_size: Annotated[Count, About("tokens in a KV page; the CPU kernels round it up to a multiple of 16")] = 16
    cuda_graph_max_bs_decode: Annotated[Positive, About("the largest batch that decodes in a CUDA graph")] = 256
    disable_decode_cuda_graph: Annotated[bool, About("capture no CUDA graphs")] = False
    enable_weights_cpu_backup: Annotated[bool, About("keep the weights on the host while memory is released")] = False

    tp_size: Annotated[Positive, Section("Parallelism"), About("tensor-parallel size")] = 1
    ep_size: Annotated[Positive, About("expert-parallel size: groups of TP ranks that shard the experts")] = 1
    attn_dp_size: Annotated[Positive, About("DP-attention size: groups of TP ranks, each with its own requests")] = 1
    enable_dp_attention: Annotated[bool, About("take --dp, or else --tp, as --attn-dp-size")] = False
    moe_dense_tp_size: Annotated[Positive | None, About("1 replicates dense MLPs on every rank")] = None
    pp_size: Annotated[Positive, About("pipeline-parallel size: stages, each with --tp ranks")] = 1
    dp_size: Annotated[Positive, About("data-parallel size: whole replicas behind this port")] = 1
    gpu_id_step: Annotated[int, Meta(ge=0), About("the stride between ranks' GPU ids; 0 shares one, slowly")] = 1
    nnodes: Annotated[Positive, About("nodes that the ranks are spread over")] = 1
    node_rank: Annotated[int, Meta(ge=0), About("this node's index; 0 serves HTTP")] = 0
    dist_init_addr: Annotated[str | None, About("the rendezvous address: host:port on node 0")] = None
    dist_timeout: Annotated[float, Meta(gt=0, le=1e6), About("seconds to wait for the other ranks to join")] = 600.0
    ray_address: Annotated[str | None, About("a Ray cluster to place the ranks on: host:port, or auto")] = None

    enable_hierarchical_cache: Annotated[
        bool, Section("Hierarchical cache and PD disaggregation"), About("offload evicted KV pages to host memory")
    ] = False
    hicache_ratio: Annotated[
        Annotated[float, Meta(gt=0, le=1e6)] | None, About("host cache size over device cache size; 2 if that fits")
    ] = None
    hicache_size: Annotated[Annotated[float, Meta(ge=0, le=1e6)] | None, About("or its size in GB per rank")] = None
    disaggregation_mode: Annotated[
        Literal["null", "prefill", "decode"], About("this server's role in prefill-decode disaggregation")
    ] = "null"
    disaggregation_bootstrap_port: Annotated[
        Port, About("where decode servers find this prefill server; 0 takes a free one")
    ] = 8998
    disaggregation_timeout: Annotated[
        float, Meta(gt=0, le=1e6), About("seconds after which either side gives up on the other")
    ] = 30.0
    disaggregation_prefill_networks: Annotated[
        list[str],
        About("where bootstrap_host may point; by default loopback, and private networks unless --host is loopback"),
    ] = []

    max_running_requests: Annotated[
        Positive | None, Section("Scheduling"), About("the largest batch; 256 on a GPU, 64 on a CPU")
    ] = None
    max_queued_requests: Annotated[Positive, About("waiting requests beyond which new ones get a 503")] = 65536
    chunked_prefill_size: Annotated[
        Annotated[int, Meta(ge=-1)] | None,
        WITH_SUFFIX,
        About("tokens per step; 8192 on a large GPU, 512 on a CPU; -1 is no limit"),
    ] = None
    max_prefill_tokens: Annotated[Count, About("an upper bound on the tokens in a step")] = 16384
    schedule_policy: Annotated[Literal["fcfs", "lpm"], About("lpm admits the longest cached prefix first")] = "fcfs"
    enable_priority_scheduling: Annotated[bool, About("let requests set a priority; larger runs first")] = False
    disable_radix_cache: Annotated[bool, About("reuse no prefixes")] = False
    disable_overlap_schedule: Annotated[bool, About("wait for each step before scheduling the next")] = False
    enable_deterministic_inference: Annotated[
        bool, About("make a request's results independent of its batch; on a CPU they always are")
    ] = False
    random_seed: Annotated[int | None, About("seeds dummy weights and requests that bring no seed")] = None

    speculative_algorithm: Annotated[
        str | None, Section("Speculative decoding"), About("NGRAM, STANDALONE, EAGLE, EAGLE3 or NEXTN")
    ] = None
    speculative_draft_model_path: Annotated[str | None, About("the draft model or head: a folder, or a Hub id")] = None
    speculative_draft_model_revision: Annotated[str | None, About("its branch, tag or commit on the Hub")] = None
    speculative_draft_model_quantization: Annotated[
        Literal["fp8", "int8", "int4", "unquant"] | None,
        About("quantises it at load, which changes only its drafts; by default, int8 for a 16-bit EAGLE head"),
    ] = None
    speculative_num_steps: Annotated[
        Annotated[int, Meta(ge=1, le=31)] | None, About("draft tokens per step; adaptive by default")
    ] = None
    speculative_num_draft_tokens: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        WITH_SUFFIX,
        About("the most tokens verified in a step: the drafts and one more"),
    ] = None
    speculative_eagle_topk: Annotated[Positive, About("above 1 it only warns, since drafts are chains")] = 1

    served_model_name: Annotated[
        str | None, Section("Requests"), About("the name in /v1/models; by default the model path")
    ] = None
    chat_template: Annotated[
        str | None, About("a Jinja file, a JSON file in SGLang's form, or a name, in place of the tokenizer's template")
    ] = None
    reasoning_parser: Annotated[str, About("the format of the model's reasoning, or none")] = "auto"
    tool_call_parser: Annotated[str, About("the format of the model's tool calls")] = "auto"
    logits_processors: Annotated[
        dict[str, Any],
        Parse(_by_name, str | list),
        About("processors that requests may name", nargs="+", action="extend", metavar="NAME=MODULE:CLASS"),
    ] = {}
    sampling_defaults: Annotated[
        Literal["model", "openai"], About("openai makes chat ignore generation_config.json")
    ] = "model"
    default_chat_template_kwargs: Annotated[JsonObject, About("JSON defaults, which a chat may override")] = {}
    preferred_sampling_params: Annotated[JsonObject, About("JSON defaults, which a request may override")] = {}
    allow_auto_truncate: Annotated[bool, About("truncate a request that is too long, rather than refuse it")] = False
    stream_interval: Annotated[Positive, About("tokens between streamed events")] = 1
    incremental_streaming_output: Annotated[bool, About("stream only what is new from /generate and Engine")] = False
    weight_version: Annotated[str, About("a label that replies carry, until an update gives another")] = "default"

    enable_lora: Annotated[bool, Section("LoRA"), About("reserve LoRA slots; --lora-paths implies it")] = False
    lora_paths: Annotated[LoRAPaths, About("adapters to load at start, each as name=path")] = []
    max_device_loras: Annotated[Positive, About("LoRA slots on the device: the most adapters in one batch")] = 8
    max_lora_rank: Annotated[Positive | None, About("by default the largest in --lora-paths, or else 16")] = None
    lora_target_modules: Annotated[
        list[str], About("such as q_proj, or all; by default those of --lora-paths, or else the dense projections")
    ] = []

    enable_multimodal: Annotated[
        bool | None, Section("Multimodal inputs"), About("load the vision and audio encoders; on if there are any")
    ] = None
    allowed_local_media_path: Annotated[str | None, About("a folder whose files requests may name")] = None
    allowed_media_domains: Annotated[
        list[str], About("hosts, or host:port, to fetch from though their addresses are not public")
    ] = []
    limit_mm_data_per_request: Annotated[
        dict[Literal["image", "audio", "video"], Annotated[int, Meta(ge=0)]],
        Parse(_json_object),
        About('JSON such as {"image": 4}; by default 64 of each'),
    ] = {}
    max_media_bytes: Annotated[Count, About("the size of one file")] = 32 << 20
    max_image_pixels: Annotated[Count, About("width times height of one image")] = 64 << 20
    max_audio_seconds: Annotated[Positive, About("the length of one audio clip")] = 600
    media_fetch_timeout: Annotated[float, Meta(gt=0, le=1e9), About("seconds for a URL, redirects included")] = 10.0

    host: Annotated[str, Section("The server"), About("the address to listen on")] = "127.0.0.1"
    port: Annotated[Port, About("the port to listen on; 0 takes a free one")] = 30000
    api_key: Annotated[Key | None, About("a bearer token that every route but health and metrics demands")] = None
    admin_api_key: Annotated[
        Key | None, About("a bearer token for weights, adapters, memory and profiles; or $SGLANG_ADMIN_API_KEY")
    ] = None
    allow_admin_without_key: Annotated[bool, About("open those routes to whoever may generate")] = False
    allowed_origins: Annotated[list[Origin], About("sites whose pages may call this server, or *")] = []
    allowed_hosts: Annotated[
        list[HostName], About("this server's names in the Host header, such as a proxy passes on, or *")
    ] = []
    max_buffered_bytes: Annotated[Count, About("the total size of buffered request bodies; more get a 503")] = (
        MAX_BUFFERED_BYTES
    )
    ssl_certfile: Annotated[str | None, About("a certificate in PEM, to serve HTTPS with")] = None
    ssl_keyfile: Annotated[str | None, About("its key, if that is in a file of its own")] = None
    ssl_keyfile_password: Annotated[str | None, About("if the key is encrypted")] = None
    ssl_ca_certs: Annotated[str | None, About("CA certificates that complete its chain")] = None
    skip_server_warmup: Annotated[bool, About("generate no token before reporting ready")] = False
    watchdog_timeout: Annotated[float, Meta(gt=0, le=1e9), About("seconds after which a step counts as hung")] = 300.0

    enable_metrics: Annotated[bool, Section("Metrics and logs"), About("serve Prometheus metrics at /metrics")] = False
    log_level: Annotated[LogLevel, About("the least severe messages to show")] = "info"
    log_format: Annotated[LogFormat, About("json writes one object on each line")] = "text"
    log_requests: Annotated[bool, About("log each request, with its prompt and its answer")] = False
    log_requests_level: Annotated[
        int, Meta(ge=0, le=3), About("0 logs counts, 1 sampling too, 2 excerpts of the text too, and 3 all of it")
    ] = 2
    decode_log_interval: Annotated[
        Annotated[int, Meta(ge=0)] | None, About("steps between stats log lines; 0 for none; by default 5 seconds")
    ] = None
