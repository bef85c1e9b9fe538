"""The request fields that routers add: the DP rank, and the bootstrap fields of PD disaggregation."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from headrace.config.server_args import Flags
from headrace.contract.kv_transfer import Bootstrap
from headrace.contract.multimodal import MultiModalItem
from headrace.errors import RequestError
from headrace.frontend.protocol.fields import Batch, Count, Fields, Many
from headrace.frontend.request import BootstrapInfo, GenerationRequest, Logprobs

DEFAULT_BOOTSTRAP_PORT = 8998
ROOMS = 2**64

Host = Annotated[str, Field(pattern=r"^[\w.:%\[\]-]+$", max_length=255)]
Port = Annotated[int, Field(ge=1, le=65535)]
RoomNumber = Annotated[int, Field(ge=0, lt=ROOMS)]


class RoutedFields(Fields):
    routed_dp_rank: Count | None = None
    data_parallel_rank: Count | None = None  # its older name
    bootstrap_host: Host | Batch[Host | None] | None = None
    bootstrap_port: Port | Many[Port | None] | None = None
    bootstrap_room: RoomNumber | Many[RoomNumber | None] | None = None

    def routed(self, requests: Sequence[GenerationRequest]) -> list[GenerationRequest]:
        """`requests` are all of this body's."""
        if self.model_fields_set.isdisjoint(RoutedFields.model_fields):
            return list(requests)
        if len(ranks := {self.routed_dp_rank, self.data_parallel_rank} - {None}) > 1:
            raise RequestError("routed_dp_rank and data_parallel_rank are one field, but they differ.")
        hosts, ports, rooms = (self._spread(f"bootstrap_{name}", requests) for name in ("host", "port", "room"))
        if isinstance(self.bootstrap_room, int):
            rooms = [(self.bootstrap_room + index) % ROOMS for index in range(len(requests))]
        infos, rank = map(_bootstrap_info, hosts, ports, rooms), next(iter(ranks), None)
        return [
            replace(each, dp_rank=rank, bootstrap_info=bootstrap_info)
            for each, bootstrap_info in zip(requests, infos, strict=True)
        ]

    def _spread(self, name: str, requests: Sequence[GenerationRequest]) -> list[Any]:
        """Some routers give a value for each sample. A prompt's KV is transferred once, so its first counts."""
        value, samples = getattr(self, name), requests[0].sampling.n
        if not isinstance(value, list):
            return [value] * len(requests)
        if len(value) not in (len(requests), len(requests) * samples):
            raise RequestError(f"{name} has {len(value)} entries, for {len(requests)} prompts.")
        return value[:: len(value) // len(requests)]


def _bootstrap_info(host: str | None, port: int | None, room: int | None) -> BootstrapInfo | None:
    if host is None and port is None and room is None:
        return None
    if host is None or room is None:
        raise RequestError(
            f"bootstrap_{'room' if host else 'host'} is missing, and the other bootstrap fields need it."
        )
    return BootstrapInfo(host.strip("[]"), port or DEFAULT_BOOTSTRAP_PORT, room)


def dp_rank_of(request: GenerationRequest, flags: Flags) -> int | None:
    ranks = flags.dp_size * flags.attn_dp_size
    if request.dp_rank is not None and request.dp_rank >= ranks:
        raise RequestError(f"routed_dp_rank is {request.dp_rank}, but this server has only 0 to {ranks - 1}.")
    return request.dp_rank


def bootstrap_of(
    bootstrap_info: BootstrapInfo, flags: Flags, packed: bytes, salt: str, media: Sequence[MultiModalItem]
) -> Bootstrap:
    if flags.disaggregation_mode == "null":
        raise RequestError("bootstrap_room needs the server to be started with --disaggregation-mode.")
    rest = repr((salt, [(mm_item.key, mm_item.packed_positions) for mm_item in media]))
    return Bootstrap(*bootstrap_info, hashlib.sha256(packed + rest.encode()).hexdigest())


def prefill_only(request: GenerationRequest) -> GenerationRequest:
    """The request as a prefill server answers it. All that was asked for is in the decode server's response.

    Routers put this one's prompt logprobs before those of the other, so the lists are there, and empty.
    """
    logprobs = request.logprobs and Logprobs(request.logprobs.top, request.logprobs.token_ids)
    return replace(request, logprobs=logprobs, hidden_states=False, experts_from=None)
