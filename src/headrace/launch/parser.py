"""The command line's parser."""

import argparse


class Parser(argparse.ArgumentParser):
    pass
