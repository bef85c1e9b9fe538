"""The requests that start and stop the torch profiler, shared by the routes and `Engine`."""

import os
import tempfile
import time
from typing import Annotated, Any, Literal

from pydantic import Field

from headrace.contract import control
from headrace.frontend.async_engine import AsyncEngine
from headrace.frontend.protocol.fields import Count, Many
from headrace.frontend.protocol.weight_sync import AdminRequest

FilePart = Annotated[str, Field(pattern=r"^[\w.-]*$", max_length=100)]


class StartProfile(AdminRequest):
    unsupported = frozenset({"profile_by_stage", "profile_stages", "merge_profiles", "detailed_annotations"})

    output_dir: str | None = None
    start_step: Count = 0
    num_steps: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    activities: Many[Literal["CPU", "GPU", "MEM"]] = Field(["CPU", "GPU"])
    with_stack: bool = True
    record_shapes: bool = False
    profile_prefix: FilePart = ""
    profile_id: FilePart = ""

    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        folder = self.output_dir or os.environ.get("SGLANG_TORCH_PROFILER_DIR") or tempfile.gettempdir()
        name = "-".join(filter(None, (self.profile_prefix, self.profile_id or f"{time.time():.3f}")))
        details = (frozenset(self.activities), self.with_stack, self.record_shapes)
        await frontend.control(control.StartProfile(folder, name, self.start_step, self.num_steps, *details))
        return {"message": "Start profiling."}


class StopProfile(AdminRequest):
    async def execute(self, frontend: AsyncEngine) -> dict[str, Any]:
        await frontend.control(control.StopProfile())
        return {"message": "Stop profiling. The trace is written."}
