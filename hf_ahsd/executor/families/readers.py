"""Which reader a model gets."""

from transformers import PreTrainedModel

from hf_ahsd.executor.families.gemma3 import Gemma3Reader
from hf_ahsd.executor.families.gemma4 import Gemma4Reader
from hf_ahsd.executor.families.gpt_oss import GptOssReader
from hf_ahsd.executor.families.granite import GraniteMoeReader, GraniteReader
from hf_ahsd.executor.families.lfm2 import Lfm2Reader
from hf_ahsd.executor.families.llama import LlamaReader
from hf_ahsd.executor.families.mamba2 import GraniteHybridReader, NemotronHReader
from hf_ahsd.executor.families.ministral3 import Ministral3Reader
from hf_ahsd.executor.families.mixtral import MixtralReader
from hf_ahsd.executor.families.olmo import OlmoReader
from hf_ahsd.executor.families.phi3 import Phi3Reader
from hf_ahsd.executor.families.qwen3_5 import Qwen35Reader
from hf_ahsd.kernels.specs import DecoderSpec
from hf_ahsd.support.model_kinds import is_multimodal

#: By the `model_type` of the model, or of its text tower.
READERS: dict[str, type[LlamaReader]] = {
    "gemma3_text": Gemma3Reader,
    "gemma4_text": Gemma4Reader,
    "gemma4_unified_text": Gemma4Reader,
    "gpt_oss": GptOssReader,
    "granite": GraniteReader,
    "granitemoe": GraniteMoeReader,
    "granitemoehybrid": GraniteHybridReader,
    "lfm2": Lfm2Reader,
    "lfm2_moe": Lfm2Reader,
    "llama": LlamaReader,
    "ministral3": Ministral3Reader,
    "mistral": LlamaReader,
    "mixtral": MixtralReader,
    "nemotron_h": NemotronHReader,
    "olmo2": OlmoReader,
    "olmo3": OlmoReader,
    "phi3": Phi3Reader,
    "qwen2": LlamaReader,
    "qwen2_5_vl_text": LlamaReader,
    "qwen2_moe": MixtralReader,
    "qwen3": LlamaReader,
    "qwen3_5_moe_text": Qwen35Reader,
    "qwen3_5_text": Qwen35Reader,
    "qwen3_moe": MixtralReader,
    "qwen3_next": Qwen35Reader,
    "qwen3_vl_moe_text": MixtralReader,
    "qwen3_vl_text": LlamaReader,
    "smollm3": LlamaReader,
}
#: Multimodal models that hand text to their tower as it is.
_WRAPPERS = frozenset(
    "gemma3 gemma4 gemma4_unified idefics3 llava mistral3 qwen2_5_vl qwen3_5 qwen3_5_moe qwen3_vl "
    "qwen3_vl_moe smolvlm".split()
)


def has_reader(model: PreTrainedModel) -> bool:
    if is_multimodal(model) and model.config.model_type not in _WRAPPERS:
        return False
    return _tower_type(model) in READERS and hasattr(model, "lm_head")


def read_decoder(model: PreTrainedModel) -> DecoderSpec:
    """Raises ValueError or AttributeError at a part that the core has no kernel for."""
    return READERS[_tower_type(model)](model).decoder()


def _tower_type(model: PreTrainedModel) -> str:
    return str(model.config.get_text_config(decoder=True).model_type)
