"""Fills the model card from an evaluation's results."""

import re
from importlib import resources

from huggingface_hub import ModelCard, ModelCardData

from hf_ahsd import __version__
from hf_ahsd.cli.export.example import Recipe, example_code
from hf_ahsd.config import MTP_DRAFT, SELF_DRAFT, Divergence, divergence_text
from hf_ahsd.evaluation.results.notes import build_notes
from hf_ahsd.evaluation.results.questions import build_advice, build_questions
from hf_ahsd.evaluation.results.tables import LEGEND, Table, detail_tables, main_tables
from hf_ahsd.evaluation.results.verdict import is_untried
from hf_ahsd.kernels.library import NO_CORE
from hf_ahsd.support.aliases import Json

_MARKUP = re.compile(r"[\\`*_\[\]<>|&!#~$]")


def render_card(repo_id: str, results: Json | None, budget: Divergence = 0) -> str:
    """The example passes the `budget`. The code is exact unless its caller says otherwise."""
    recipe, measured = Recipe(), None
    if budget:
        _check_measured(budget, results)
    if results is not None:
        try:
            recipe, measured = Recipe.from_results(results, budget), _measurements(results)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"The results file is incomplete or damaged: {error!r}.") from error
    template = resources.files(__package__).joinpath("model_card_template.md")
    card = ModelCard.from_template(
        ModelCardData(),
        template_str=template.read_text(encoding="utf-8"),
        version=__version__,
        models=as_text(_describe(recipe)),
        needs_package=recipe.needs_package,
        example=example_code(recipe, repo_id),
        measured=measured,
        budget=budget and divergence_text(budget),
    )
    return f"{card.content.rstrip()}\n"


def _check_measured(budget: Divergence, results: Json | None) -> None:
    if results is None:
        raise ValueError(
            "--max-divergence needs --results, so that the card can say what it loses."
        )
    overall, settings = results.get("overall", {}), results.get("settings", {})
    if (figures := overall.get(name := f"ahsd {divergence_text(budget)}")) is None:
        known = ", ".join(map(divergence_text, settings.get("max_divergence", ())))
        raise ValueError(f"The results have no {name}. They measured the budgets {known}.")
    if figures.get("fallback") or is_untried(figures):
        raise ValueError(f"The results say nothing about {name}, since no draft ran under it.")
    if settings.get("gate") or settings.get("candidate_generator"):
        raise ValueError(f"{name} was measured with your own code, which an export cannot carry.")


def _describe(recipe: Recipe) -> str:
    target = recipe.model + f" in {recipe.precision}" * bool(recipe.precision)
    target += f" with the adapter {recipe.adapter}" * bool(recipe.adapter)
    own = {"": "n-gram lookup", SELF_DRAFT: "its own int8 copy", MTP_DRAFT: "its own MTP head"}
    draft = own.get(recipe.draft, recipe.draft)
    return f"The target is {target}, and its draft is {draft}."


def _kernels(results: Json) -> str:
    used = {figures.get("kernels") for figures in results["overall"].values()} - {None}
    if cores := sorted(used - {NO_CORE}):
        return (
            f"AHSD ran on the compiled core ({cores[0]}), so install hf_ahsd to get these speeds."
        )
    if used:
        return "AHSD ran on torch's kernels."
    return "On a CPU, these speeds may need the compiled core, which comes with hf_ahsd."


def _measurements(results: Json) -> Json:
    settings, hardware = results["settings"], results["hardware"]
    data = " from ".join(filter(None, (settings["suite"], settings["data_name"])))
    versions = ", ".join(f"{name} {at}" for name, at in results["versions"].items() if at)
    setup = (
        f"Measured on {data}, with up to {settings['max_new_tokens']} new tokens at batch size "
        f"{settings['batch_size']}, in {hardware['dtype']} on {hardware['device']} with "
        f"{hardware['threads']} CPU threads ({versions})."
    )
    return {
        "questions": [
            (text, list(map(as_text, answers))) for text, answers in build_questions(results)
        ],
        "advice": as_text(" ".join(build_advice(results))),
        "setup": as_text(" ".join([setup, _kernels(results), *build_notes(results), LEGEND])),
        "tables": [(table.title, _markdown(table)) for table in main_tables(results)],
        "details": [(table.title, _markdown(table)) for table in detail_tables(results)],
    }


def _markdown(table: Table) -> str:
    lines = [table.header, ["---"] * len(table.header), *table.rows]
    return "\n".join(f"| {' | '.join(map(as_text, line))} |" for line in lines)


def as_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
