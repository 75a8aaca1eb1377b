"""A saved measurement of one model pair on one machine."""

import dataclasses
import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path

from hf_ahsd.config import Divergence, check_count, check_divergence, check_number
from hf_ahsd.kernels.timings.curves import Costs, PassCost
from hf_ahsd.support.aliases import Json
from hf_ahsd.support.saving import save_files

_FORMAT = "hf-ahsd-profile"
_VERSION = 1


@dataclass(frozen=True)
class Profile:
    costs: Costs
    max_divergence: Divergence
    #: How often the draft's first choice was the target's. Each row's controller starts from it.
    acceptance: float
    #: What was measured and where, for the reader.
    about: Json = dataclasses.field(default_factory=dict)

    @property
    def winner(self) -> str | None:
        """The name of the draft that won its race, if it had one."""
        return self.about.get("winner")

    def without_winner(self) -> "Profile":
        about = {key: value for key, value in self.about.items() if key != "winner"}
        return dataclasses.replace(self, about=about)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the profile. Of existing files, it replaces only a profile."""
        content = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self)}
        save_files({Path(path): [json.dumps(content, indent=1), "\n"]}, is_profile)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        try:
            content = json.loads(Path(path).read_bytes())
            if not isinstance(content, dict) or content.get("format") != _FORMAT:
                raise ValueError("it was not written by `hf-ahsd calibrate`")
            if content["version"] != _VERSION:
                raise ValueError(f"its format version is {content['version']}; upgrade hf_ahsd")
            check_divergence(content["max_divergence"])
            check_number("acceptance", content["acceptance"], most=1)
            if not isinstance(dict(content["about"]).get("winner"), str | None):
                raise ValueError("its winner is no name")
            costs = Costs(*(_read_curve(content["costs"][name]) for name in ("target", "draft")))
            return cls(costs, content["max_divergence"], content["acceptance"], content["about"])
        except KeyError as error:
            raise ValueError(f"profile {str(path)!r} lacks the entry {error}.") from error
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"profile {str(path)!r} cannot be used: {error}.") from error


def is_profile(path: Path) -> bool:
    try:
        Profile.load(path)
    except ValueError:
        return False
    return True


def _read_curve(content: Json) -> PassCost:
    points = list(zip(content["tokens"], content["milliseconds"], strict=True))
    for tokens, milliseconds in points:
        check_count("tokens", tokens)
        check_number("milliseconds", milliseconds)
    rising = all(a < b and 0 < x <= y for (a, x), (b, y) in itertools.pairwise(points))
    if len(points) < 2 or points[0][0] != 1 or not rising:
        raise ValueError("a cost curve needs two or more rising points, starting at one token")
    check_number("per_cached_token", streaming := content["per_cached_token"])
    # Profiles of 0.2.0 and before lack this entry.
    check_number("per_query_and_key", arithmetic := content.get("per_query_and_key", 0.0))
    return PassCost(tuple(content["tokens"]), tuple(content["milliseconds"]), streaming, arithmetic)
