"""Writes a quantized model's folder, with a README that says what it needs."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import PreTrainedModel

from hf_ahsd import __version__
from hf_ahsd.cli.export.card import as_text
from hf_ahsd.cli.export.example import public_name
from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.quantize.layers import precision_of
from hf_ahsd.support.pretrained import auto_class_of
from hf_ahsd.support.saving import naming, staging_folder

_README = """\
---
library_name: transformers
tags: [hf_ahsd, {precision}]
---

# {name} in {precision}

These are the weights of {origin}, quantized to {precision} for a CPU by hf_ahsd {version}.
The licence of the original applies.

They need the Python package hf_ahsd, in that version or a later one. Import it before you load
the model:

```python
import hf_ahsd
from transformers import {model_class}

model = {model_class}.from_pretrained("path/to/this/folder")
```

With `device_map="cuda"` and a `dtype`, the weights are turned into floats as they load.
"""


def check_writable(folder: Path) -> None:
    """So that a bad place is found out before the work, and not after it."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} exists and is not an empty folder. Choose another --output.")
    with naming(folder):
        nearest = next(each for each in folder.resolve().parents if each.exists())
        tempfile.TemporaryFile(dir=nearest).close()


def save_folder(
    folder: Path, model: PreTrainedModel, companions: Sequence[Any], setup: Setup
) -> None:
    """Beside the folder first, so that a run that is cut off leaves no half of a model."""
    place = folder.resolve()
    try:
        with staging_folder(place.parent) as staged:
            for each in (model, *companions):
                each.save_pretrained(staged)
            readme = staged / "README.md"
            readme.write_text(_readme(model, setup), encoding="utf-8")
            for weights in staged.glob("*.safetensors"):  # which safetensors makes private
                shutil.copymode(readme, weights)
            _put_in_place(staged, place)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{folder} cannot be written: {error}") from error


def _put_in_place(staged: Path, place: Path) -> None:
    if not place.exists():
        staged.rename(place)
        return
    # The user's empty folder stays itself. It holds no model until its config has come.
    for file in sorted(staged.iterdir(), key=lambda each: each.name == "config.json"):
        shutil.move(file, place)


def _readme(model: PreTrainedModel, setup: Setup) -> str:
    name, adapter = (as_text(public_name(each)) for each in (setup.model, setup.adapter))
    return _README.format(
        name=name,
        origin=f"{name} with the adapter {adapter} merged in" if adapter else name,
        precision=precision_of(model),
        version=__version__,
        model_class=auto_class_of(model).__name__,
    )
