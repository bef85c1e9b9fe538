"""What the fork server imports, so that the processes that it forks need not."""

import gc
import importlib

MODULES = [
    "headrace.cli.main",
    "headrace.cli.route",
    "headrace.launch.disaggregation",
    "headrace.launch.serve",
    "headrace.launch.worker",
    "headrace.launch.worker_main",
    "headrace.ops.cpu",
    "pytest",  # multiprocessing imports the main script again in each child
    "tests.support.forks",
]

gc.disable()
for module in MODULES:
    importlib.import_module(module)
gc.freeze()
gc.enable()
