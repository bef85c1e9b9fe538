"""MXFP4, the format of gpt-oss's experts."""

from headrace.models.quantization.reading import Reader, Settings, microscaled_fp4


def reader(settings: Settings) -> Reader:
    return lambda module: microscaled_fp4(module, "blocks", "scales") if module.get("blocks") else None
