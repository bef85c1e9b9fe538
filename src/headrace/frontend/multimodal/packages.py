"""The optional Python packages that each modality needs, and the command that installs the missing ones."""

import re
import shlex
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import NamedTuple

from headrace.contract.multimodal import Modality


class Package(NamedTuple):
    name: str
    module: str
    lowest: str
    below: str

    @property
    def requirement(self) -> str:
        return f"{self.name}>={self.lowest},<{self.below}"

    def fault(self) -> str | None:
        """It imports nothing. A newer version than was tried is left to work if it can."""
        if find_spec(self.module) is None:
            return f"{self.name} is not installed"
        try:
            installed = version(self.name)
        except PackageNotFoundError:  # a fork with another name, or a checkout
            return None
        if _release(installed) < _release(self.lowest):
            return f"{self.name} {installed} is too old"
        return None


# As in the extra `media` of pyproject.toml.
TRANSFORMERS = Package("transformers", "transformers", "5.27", "5.28")
NEEDED: dict[Modality, list[Package]] = {
    "image": [TRANSFORMERS, Package("pillow", "PIL", "10.1", "14")],
    "audio": [TRANSFORMERS, Package("soundfile", "soundfile", "0.12.1", "0.15"), Package("soxr", "soxr", "0.4", "2")],
}


def lacking_packages(*modalities: Modality) -> str | None:
    """Why they cannot be served and what to run, without a final full stop. None if nothing is lacking."""
    packages = dict.fromkeys(package for modality in modalities for package in NEEDED[modality])
    faults = {package.requirement: fault for package in packages if (fault := package.fault())}
    if not faults:
        return None
    command = shlex.join(["pip", "install", *faults])
    return f"{', '.join(faults.values())}. For {' and '.join(modalities)} input, run `{command}` and start it again"


def _release(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:3]]
