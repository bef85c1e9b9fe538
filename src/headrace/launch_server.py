"""`python -m headrace.launch_server` is `headrace serve`, for scripts written for SGLang."""

import sys

from headrace.cli.main import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
