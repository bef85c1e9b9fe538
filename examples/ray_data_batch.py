"""Generates for every row of a dataset with Ray Data, on one node or on a whole cluster.

Run: pip install "ray[data]", then: python examples/ray_data_batch.py [MODEL]
"""

import sys
from typing import Any

import ray

import headrace

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTRIES = ["Egypt", "France", "Italy", "Japan", "Kenya", "Norway", "Peru", "Spain"]


class Complete:
    """Ray makes one in each actor, so a model is loaded once for many batches."""

    def __init__(self, model: str) -> None:
        self.engine = headrace.Engine(model_path=model)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        replies = self.engine.generate(batch["prompt"].tolist(), {"temperature": 0, "max_new_tokens": 8, "stop": "."})
        return batch | {"completion": [reply["text"] for reply in replies]}


# This joins the cluster that this node is in, or else starts one that ends with the script.
ray.init(include_dashboard=False, log_to_driver=False)
gpus = int(ray.cluster_resources().get("GPU", 0))

# A real job has `ray.data.read_parquet` here, batches of a thousand rows, and `write_parquet` at the end.
prompts = ray.data.from_items([{"prompt": f"The capital of {country} is"} for country in COUNTRIES])
completions = prompts.map_batches(
    Complete,
    fn_constructor_args=[MODEL],
    batch_size=4,
    compute=ray.data.ActorPoolStrategy(size=max(gpus, 1)),  # an engine for each GPU
    num_gpus=1 if gpus else 0,
)
for row in completions.iter_rows():
    print(f"{row['prompt']}: {row['completion']!r}")
