"""`hf-ahsd eval`."""

import argparse
import sys

from hf_ahsd.cli.shared import given_options
from hf_ahsd.data.journal import join_processes
from hf_ahsd.evaluation import evaluate
from hf_ahsd.results.tables import build_notes, build_tables


def run(options: argparse.Namespace) -> int:
    results = evaluate(**given_options(options, "max_quality_loss"))
    limit = options.max_quality_loss
    over = {
        name: figures["quality_loss"]
        for name, figures in results["overall"].items()
        if limit is not None and name.startswith("ahsd") and figures["quality_loss"] > limit
    }
    state = join_processes(options.device)
    if state.is_main_process:
        print(*build_tables(results), " ".join(build_notes(results)), sep="\n\n")
        print(f"The report is {options.output / 'report.html'}.")
        for name, loss in over.items():
            print(f"{name} loses {loss:.2%}, more than --max-quality-loss.", file=sys.stderr)
    state.destroy_process_group()
    return 1 if over else 0
