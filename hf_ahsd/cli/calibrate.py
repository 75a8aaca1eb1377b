"""`hf-ahsd calibrate`."""

import argparse

from hf_ahsd.cli.shared import given_options
from hf_ahsd.evaluation.calibration import calibrate
from hf_ahsd.evaluation.plan import Plan
from hf_ahsd.profile import Profile
from hf_ahsd.results.file import FEWEST_EXAMPLES
from hf_ahsd.results.tables import Table


def run(options: argparse.Namespace) -> int:
    if options.output.exists():
        Profile.load(options.output)  # only a profile may be overwritten
    options.output.parent.mkdir(parents=True, exist_ok=True)
    plan = Plan(**given_options(options, "max_quality_loss", "output"))
    profile = calibrate(plan, options.max_quality_loss)
    profile.save(options.output)

    about = profile.about
    runs = [("tuning", budget, each) for budget, each in about["tuning"].items()]
    runs.append(("held out", f"{profile.max_divergence:g}", about["confirmation"]))
    rows = [
        [
            stage,
            budget,
            str(each["examples"]),
            f"{each['speedup']:.2f}x",
            f"{each['quality_loss']:.2%}",
        ]
        for stage, budget, each in runs
    ]
    print(
        Table(
            "Against plain greedy", ["prompts", "budget", "examples", "speed", "quality loss"], rows
        )
    )
    if about["confirmation"]["examples"] < FEWEST_EXAMPLES:
        print(f"The sample is too small to trust. Use {2 * FEWEST_EXAMPLES} prompts or more.")
    if not about["worth_using"]:
        print("This pair is not worth using here. Try a smaller draft or a larger target.")
    print(f"Saved {options.output} with max_divergence={profile.max_divergence:g}.")
    return 0
