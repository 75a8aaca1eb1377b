"""Lets people see the method work on a toy pair, or on a model as its own draft.

Such a pair has no time to gain, so by its true costs the draft would never run.
"""

import dataclasses

from transformers import PreTrainedModel

from hf_ahsd.drafts.forward import has_lean_form
from hf_ahsd.executor.forward.selection import suits_core
from hf_ahsd.frontend.planning.settings import Settings
from hf_ahsd.kernels.timings.curves import Costs, PassCost
from hf_ahsd.support.model_kinds import unwrap
from hf_ahsd.support.workload import Workload

#: Those of a large target with a small draft.
NOMINAL_COSTS = Costs(PassCost((1, 101), (1.0, 2.0)), PassCost((1, 101), (0.05, 0.1)))
_TOY_WEIGHTS = 4_000_000  # below this, Python and not the model sets the speed


def with_toy_defaults(model: PreTrainedModel, settings: Settings) -> Settings:
    """The settings as they are, for any real pair."""
    model, draft, config = unwrap(model), unwrap(settings.source.module), settings.config
    if draft is not model and not all(map(is_toy, filter(None, (model, draft)))):
        return settings
    if draft is not None and config.draft_precision == "auto":
        # Rounding it to int8 would only lose acceptance.
        precision = "native" if suits_core(draft) or has_lean_form(draft) else "stock"
        config = dataclasses.replace(config, draft_precision=precision)
    return dataclasses.replace(settings, config=config, costs=settings.costs or NOMINAL_COSTS)


def is_toy(model: PreTrainedModel) -> bool:
    """The head is left out, since a toy may have a real vocabulary."""
    return Workload.of(getattr(model, "base_model", model)).weights < _TOY_WEIGHTS
