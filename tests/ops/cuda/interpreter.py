"""Changes to Triton's interpreter, in which the Triton kernels run where there is no GPU."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter

patch_language = interpreter._patch_lang


def skip_needless_work():
    """This makes the interpreter about three times as fast, with the same results."""
    interpreter._patch_lang = patch_language_once
    # It would repeat integer arithmetic in 64 bits to find overflows, which it reports only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def patch_language_once(function):
    """The interpreter patches all of `triton.language` at each launch, and again at each call within the kernel."""
    modules = [value for value in function.__globals__.values() if value is tl or value is tl.core]
    if any(tl.core.is_builtin(module.load) for module in modules):
        return patch_language(function)
    return interpreter._LangPatchScope()


def add_products_in_order(monkeypatch):
    """NumPy's matmul picks its order of additions by the shapes. A GPU adds along K, starting from the accumulator."""

    def dot(builder, a, b, accumulator, *precision):
        total = accumulator.data.copy()
        left, right = a.data.astype(total.dtype), b.data.astype(total.dtype)
        for k in range(len(right)):
            total += left[:, k, None] * right[k]
        return interpreter.TensorHandle(total, accumulator.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
