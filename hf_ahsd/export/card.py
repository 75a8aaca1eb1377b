"""Fills the model card from an evaluation's results."""

import re
from importlib import resources
from pathlib import PurePath
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from hf_ahsd import __version__
from hf_ahsd.results.tables import Table, build_notes, build_tables

_EXAMPLE_PAIR = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&!#~$]")


def render_card(repo_id: str, results: dict[str, Any] | None) -> str:
    model, draft = _EXAMPLE_PAIR
    measured = None
    if results is not None:
        try:
            model, draft = (_public_name(results["settings"][key]) for key in ("model", "draft"))
            measured = _measurements(results)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"The results file is incomplete or damaged: {error!r}.") from error
    template = resources.files(__package__).joinpath("model_card_template.md")
    card = ModelCard.from_template(
        ModelCardData(),
        template_str=template.read_text(encoding="utf-8"),
        version=__version__,
        model=_as_text(model),
        draft=_as_text(draft),
        literals={"model": repr(model), "draft": repr(draft), "repo_id": repr(repo_id)},
        measured=measured,
    )
    return f"{card.content.rstrip()}\n"


def _measurements(results: dict[str, Any]) -> dict[str, Any]:
    settings, hardware = results["settings"], results["hardware"]
    data = " from ".join(filter(None, (settings["suite"], settings["data_name"])))
    versions = ", ".join(f"{name} {at}" for name, at in results["versions"].items() if at)
    setup = (
        f"Measured on {data}, with up to {settings['max_new_tokens']} new tokens at batch size "
        f"{settings['batch_size']}, in {hardware['dtype']} on {hardware['device']} with "
        f"{hardware['threads']} CPU threads ({versions})."
    )
    return {
        "setup": _as_text(" ".join([setup, *build_notes(results)])),
        "tables": [(table.title, _markdown(table)) for table in build_tables(results)],
    }


def _markdown(table: Table) -> str:
    lines = [table.header, ["---"] * len(table.header), *table.rows]
    return "\n".join(f"| {' | '.join(map(_as_text, line))} |" for line in lines)


def _as_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _public_name(model: str | None) -> str:
    """A Hub id as it is, and a local model without the folders above it."""
    return model if model and _HUB_ID.fullmatch(model) else PurePath(model or "").name
