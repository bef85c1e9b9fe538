"""Starting and stopping the profiler. Routes and `Engine` read their arguments into these."""

import os
import tempfile
import time
from typing import Annotated, Any, Literal

from pydantic import Field

from headrace.contract import orders
from headrace.frontend.fields import Count, Many
from headrace.frontend.frontend import Frontend
from headrace.frontend.rollouts import Instruction

FilePart = Annotated[str, Field(pattern=r"^[\w.-]*$", max_length=100)]


class StartProfile(Instruction):
    unsupported = frozenset({"profile_by_stage", "profile_stages", "merge_profiles", "detailed_annotations"})

    output_dir: str | None = None
    start_step: Count = 0
    num_steps: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    activities: Many[Literal["CPU", "GPU", "MEM"]] = Field(["CPU", "GPU"])
    with_stack: bool = True
    record_shapes: bool = False
    profile_prefix: FilePart = ""
    profile_id: FilePart = ""

    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        folder = self.output_dir or os.environ.get("SGLANG_TORCH_PROFILER_DIR") or tempfile.gettempdir()
        name = "-".join(filter(None, (self.profile_prefix, self.profile_id or f"{time.time():.3f}")))
        details = (frozenset(self.activities), self.with_stack, self.record_shapes)
        await frontend.order(orders.StartProfile(folder, name, self.start_step, self.num_steps, *details))
        return {"message": "Start profiling."}


class StopProfile(Instruction):
    async def carry_out(self, frontend: Frontend) -> dict[str, Any]:
        await frontend.order(orders.StopProfile())
        return {"message": "Stop profiling. The trace is written."}
