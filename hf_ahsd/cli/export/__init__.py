"""`hf-ahsd export`, and the other folders that the commands write."""

import argparse

from hf_ahsd.cli.export.folder import export


def run(options: argparse.Namespace) -> int:
    export(options.folder, options.results, options.repo_id, options.max_divergence)
    print(f"Wrote {options.folder}. Pass it as `custom_generate=`, or upload it with `hf upload`.")
    if options.results is None:
        print("Its card has no figures. To add them, give --results a file from `hf-ahsd eval`.")
    return 0
