"""Fills the model card from an evaluation's results."""

import re
from importlib import resources

from huggingface_hub import ModelCard, ModelCardData

from hf_ahsd import __version__
from hf_ahsd.cli.export.example import Recipe, example_code
from hf_ahsd.config import MTP_DRAFT, SELF_DRAFT
from hf_ahsd.evaluation.results.tables import Table, build_notes, build_tables
from hf_ahsd.kernels.library import NO_CORE
from hf_ahsd.support.aliases import Json

_MARKUP = re.compile(r"[\\`*_\[\]<>|&!#~$]")


def render_card(repo_id: str, results: Json | None) -> str:
    recipe, measured = Recipe(), None
    if results is not None:
        try:
            recipe, measured = Recipe.from_results(results), _measurements(results)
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
    )
    return f"{card.content.rstrip()}\n"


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
        "decoding": "sampling" if settings.get("temperature") else "greedy decoding",
        "setup": as_text(" ".join([setup, _kernels(results), *build_notes(results)])),
        "tables": [(table.title, _markdown(table)) for table in build_tables(results)],
    }


def _markdown(table: Table) -> str:
    lines = [table.header, ["---"] * len(table.header), *table.rows]
    return "\n".join(f"| {' | '.join(map(as_text, line))} |" for line in lines)


def as_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
