"""`hf-ahsd calibrate`."""

import argparse

from hf_ahsd.cli.shared import given_options
from hf_ahsd.config import NO_DRAFT, divergence_text
from hf_ahsd.evaluation.calibration import calibrate
from hf_ahsd.evaluation.plan import Plan
from hf_ahsd.evaluation.results.file import FEWEST_EXAMPLES
from hf_ahsd.evaluation.results.tables import Table
from hf_ahsd.executor.profile import is_profile
from hf_ahsd.support.saving import check_replaceable


def run(options: argparse.Namespace) -> int:
    check_replaceable(options.output, is_profile)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    drafts = list(dict.fromkeys(name for each in options.draft for name in each.split(",")))
    given = given_options(options, "max_quality_loss", "output", "draft")
    plans = [Plan(**given, draft=draft) for draft in drafts]  # each is checked
    profile = calibrate(plans[0], options.max_quality_loss, drafts)
    profile.save(options.output)

    about, chosen = profile.about, divergence_text(profile.max_divergence)
    if ranking := about["ranking"]:
        rows = [[name, f"{speedup:.2f}x", f"{per_pass:.2f}"] for name, speedup, per_pass in ranking]
        print(Table("Predicted for exact mode", ["draft", "speed", "tokens/pass"], rows), "\n")
    runs = [("tuning", budget, each) for budget, each in about["tuning"].items()]
    runs.append(("held out", chosen, about["confirmation"]))
    rows = [
        [stage, budget, str(f["examples"]), f"{f['speedup']:.2f}x", f"{f['quality_loss']:.2%}"]
        for stage, budget, f in runs
    ]
    title = f"With --draft {about['draft'] or NO_DRAFT}, against plain decoding"
    print(Table(title, ["prompts", "budget", "examples", "speed", "quality loss"], rows))
    if about["confirmation"]["examples"] < FEWEST_EXAMPLES:
        print(f"The sample is too small to trust. Use {2 * FEWEST_EXAMPLES} prompts or more.")
    for reason in about["passed_over"]:
        print(reason)
    if not about["worth_using"]:
        print("This pair is not worth using here. Try a smaller draft or a larger target.")
    print(f"Saved {options.output} with max_divergence={chosen}.")
    return 0
