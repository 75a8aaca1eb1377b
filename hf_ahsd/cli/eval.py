"""`hf-ahsd eval`."""

import argparse

from hf_ahsd.cli.shared import given_options, printable
from hf_ahsd.evaluation import evaluate
from hf_ahsd.evaluation.results.notes import build_notes
from hf_ahsd.evaluation.results.questions import build_advice, build_questions
from hf_ahsd.evaluation.results.tables import LEGEND, main_tables
from hf_ahsd.io.runs.journal import join_processes


def run(options: argparse.Namespace) -> int:
    results = evaluate(**given_options(options))
    state = join_processes(options.device)
    if state.is_main_process:
        parts = [
            *("\n  ".join([text, *answers]) for text, answers in build_questions(results)),
            "\n".join(build_advice(results)),
            " ".join([*build_notes(results), LEGEND]),
            *main_tables(results),
        ]
        print(printable("\n\n".join(map(str, parts))))
        print(f"\nThe details are in {options.output / 'report.html'}.")
    state.destroy_process_group()
    return 1 if results["check"] and results["check"]["failures"] else 0
