"""Loads a target by its name, with the precision, the device and the adapter that it is to have."""

import torch
from transformers import AutoConfig, PreTrainedModel

from hf_ahsd.io.loading.setup import Setup
from hf_ahsd.quantize.configs import CONFIGS, saved_precision
from hf_ahsd.quantize.packing import pack_weights
from hf_ahsd.support.aliases import Keywords
from hf_ahsd.support.pretrained import load_model, load_pretrained, located


def load_target(
    setup: Setup, dtype: str, device: torch.device, precision: str | None = None
) -> PreTrainedModel:
    name, is_gguf = setup.model, located(setup.model)[1] is not None
    options: Keywords = {
        "revision": setup.revision,
        "trust_remote_code": setup.trust_remote_code,
    }
    config = load_pretrained(AutoConfig, name, **options)
    if saved := saved_precision(config):
        if precision not in (None, saved):
            raise ValueError(f"{name} is in {saved} already. For {precision}, give the original.")
        # Anywhere else it would become floats, so that has to be asked for.
        device = device if setup.device else torch.device("cpu")
    elif precision and not is_gguf:
        options["quantization_config"] = CONFIGS[precision]()
    adapter = None
    if setup.adapter is not None:
        from hf_ahsd.io.loading.adapter import Adapter  # PEFT is optional

        adapter = Adapter(setup.adapter)
        options["kind"] = adapter.model_class(config)
    model = load_model(name, config, dtype=dtype, device_map=device, **options)
    if precision and is_gguf:  # transformers takes only one quantizer, and has its own for these
        pack_weights(model, precision)
    return model if adapter is None else adapter.applied_to(model)
