"""Each file has `CASES`: by name, a function that saves a tiny checkpoint to a folder and returns its reference."""

import importlib
import pkgutil

CASES = {
    name: save
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for name, save in importlib.import_module(module.name).CASES.items()
}
