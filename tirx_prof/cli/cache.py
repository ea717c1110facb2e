"""`tirx-prof cache`: what the disk cache holds, and clearing it."""

import argparse
from typing import Any

from tirx_prof.support import text


def add_commands(commands: Any) -> None:
    """Add `cache` to the subcommands."""
    command = commands.add_parser("cache", help="show or clear the cache of builds")
    command.add_argument(
        "--clear",
        nargs="?",
        const="builds",
        choices=("builds", "all"),
        help="delete the builds, or with `all` also the tuning results",
    )
    command.set_defaults(run=_cache)


def _cache(arguments: argparse.Namespace) -> None:
    from tirx_prof.codegen import cache

    limit = text.size(cache.size_limit())
    if arguments.clear:
        cache.delete(cache.build_files())
    if arguments.clear == "all":
        cache.delete(cache.tuning_files())
    kinds = (("builds", cache.build_files(), limit), ("tuning results", cache.tuning_files(), "-"))
    rows = [
        [name, str(len(files)), text.size(sum(it.st_size for it in files.values())), most]
        for name, files, most in kinds
    ]
    print(text.printable(str(cache.cache_folder())))
    print(text.table(["", "files", "size", "limit"], rows))
