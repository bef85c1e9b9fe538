"""As compile_for_gpu.py, but it stops after Triton's front end, and prints only the kernels' names.

That takes a tenth of the time, and still checks what the interpreter never sees: bfloat16, and the branches for Hopper.
"""

import json
import sys
from types import SimpleNamespace

import triton.compiler
from triton._C.libtriton import ir

from tests.ops.cuda.compile_for_gpu import main


def lower(source, target, options):
    backend, context = triton.compiler.make_backend(target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    options = backend.parse_options(options)
    source.make_ir(target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context)
    return SimpleNamespace(name=source.name, metadata=SimpleNamespace(shared=0))


if __name__ == "__main__":
    triton.compiler.compile = lower
    capability = int(sys.argv[1])
    print(json.dumps(list(main(capability, beyond_dense=False) | main(capability, beyond_dense=True))))
