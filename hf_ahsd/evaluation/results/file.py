"""The format of results.json."""

import json
import re
from pathlib import Path

from hf_ahsd.support.aliases import Json

HEADER = {"format": "hf-ahsd-results", "version": 1}

#: The contenders that others are compared with: a budget with exact mode, and any other with plain.
PLAIN, EXACT = "plain", "ahsd 0"
#: With fewer examples, no difference gets a verdict.
FEWEST_EXAMPLES = 10
TOO_FEW = "too few examples to tell"


def load_results(path: Path) -> Json:
    """Read results.json, given its path or its folder."""
    path = path / "results.json" if path.is_dir() else path
    try:
        results = json.loads(path.read_bytes())
        if not isinstance(results, dict) or results.get("format") != HEADER["format"]:
            raise ValueError("it is not a results.json from `hf-ahsd eval`")
        if results.get("version") != HEADER["version"]:
            raise ValueError(f"its format version is {results.get('version')}; upgrade hf_ahsd")
        for name, figures in results.get("overall", {}).items():  # once, the name said it all
            found = re.match(r"ahsd ([\d.e-]+)", name)
            figures.setdefault("budget", found and float(found[1]))
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"The results in {path} cannot be used: {error}.") from error
    return results


def is_greedy_choice(results: Json) -> bool:
    """Whether each token was to be the target's best, so that a recount can tell the loss."""
    settings = results["settings"]
    return not settings.get("temperature") and settings.get("repetition_penalty") in (None, 1)


def is_results(path: Path) -> bool:
    try:
        load_results(path)
    except ValueError:
        return False
    return True
