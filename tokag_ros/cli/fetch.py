"""`tokag fetch` downloads the weights of a preset's models and prints their directories."""

from __future__ import annotations

import argparse
import json

from tokag_ros.cli.options import add_settings_options, build_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_options(parser)


def run(args: argparse.Namespace) -> int:
    from tokag_ros.models.weights import fetch_model

    directories = {
        name: str(fetch_model(name)) for name in build_settings(args).model_names.values()
    }
    listing = "\n".join(f"{name}: {directory}" for name, directory in directories.items())
    print(json.dumps(directories) if args.json else listing)
    return 0
