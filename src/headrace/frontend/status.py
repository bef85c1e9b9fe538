"""What the routes and `Engine` tell of a running engine: its health, its model and its settings."""

from typing import Any

from msgspec.structs import asdict

from headrace.config.server_args import SECRETS
from headrace.frontend.async_engine import AsyncEngine
from headrace.version import __version__


async def check_health(frontend: AsyncEngine) -> None:
    """Raises unless the engine makes progress. The watchdog covers a busy engine, and an idle one is probed."""
    async with frontend.control.probe_lock:
        if not frontend.is_busy():
            await (frontend.control.loads() if frontend.paused else frontend.probe())


def model_info(frontend: AsyncEngine) -> dict[str, Any]:
    bundle = frontend.bundle
    chat_format = bundle.chat().format if bundle.has_tokenizer and not bundle.pooling else None
    return {
        "model_path": frontend.control.model_path,
        "tokenizer_path": frontend.flags.tokenizer_path or frontend.flags.model_path,
        "served_model_name": frontend.model_name,
        "is_generation": bundle.pooling is None,
        "weight_version": frontend.weight_version,
        "preferred_sampling_params": frontend.flags.preferred_sampling_params or None,
        "model_type": bundle.config.get("model_type"),
        "architectures": bundle.config.get("architectures"),
        "has_image_understanding": bundle.takes("image"),
        "has_audio_understanding": bundle.takes("audio"),
        "reasoning_parser": chat_format and chat_format.reasoning_parser,
        "tool_call_parser": chat_format and chat_format.tool_call_parser,
    }


async def server_info(frontend: AsyncEngine) -> dict[str, Any]:
    loads = await frontend.control.loads()
    return {
        **asdict(frontend.flags),
        **asdict(frontend.engine),
        **model_info(frontend),
        **{name: getattr(frontend.flags, name) and "<redacted>" for name in SECRETS},
        "adapters": frontend.adapters.paths,
        "status": "ready",
        "version": __version__,
        "max_total_num_tokens": frontend.engine.max_total_tokens,
        "max_req_input_len": frontend.engine.context_length - 1,
        "internal_states": [{"dp_rank": rank, **asdict(load)} for rank, load in loads.items()],
    }
