"""The argument parser. A usage error gets one line, which suggests what was meant and echoes no value."""

import argparse
import re
from typing import Any, NoReturn

from headrace.quoting import suggestion

USAGE_STATUS = 2
FLAG = re.compile(r"(--[\w-]+|-[a-z-]{1,20})(=.*)?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Here, and not in `parse_args`, since only a subcommand's parser knows its options."""
        parsed, extras = super().parse_known_args(args, namespace)
        if unknown := next((name[1] for word in extras if (name := FLAG.fullmatch(word))), None):
            options = [each for action in self._actions for each in action.option_strings]
            hint = suggestion(unknown.replace("_", "-"), options) or f" `{self.prog} --help` lists them."
            self.error(f"There is no flag {unknown}.{hint}")
        if extras:
            self.error(f"{len(extras)} of the words belong to no flag. `{self.prog} --help` shows the usage.")
        return parsed, extras

    def error(self, message: str) -> NoReturn:
        if choice := re.search(r"invalid choice: '(.*?)' \(choose from (.*)\)", message):
            message += "." + suggestion(choice[1], re.findall(r"[\w-]+", choice[2]))
        elif message.endswith("required: COMMAND"):
            self.exit(USAGE_STATUS, self.format_help())
        message = re.sub(r"(?<=^ambiguous option: )([^=]*)=.*(?= could match)", r"\1", message)
        self.exit(USAGE_STATUS, f"headrace: {message}\n")
