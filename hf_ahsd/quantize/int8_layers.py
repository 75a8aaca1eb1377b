"""Opens the pickles of int8 models that earlier releases wrote, which call for these names."""

import sys

from hf_ahsd.quantize import layers, quantizer, weight

Int8Linear, Int8Conv1D = layers.QuantizedLinear, layers.QuantizedConv1D
Int8Experts, Int8TiedHead = layers.QuantizedExperts, layers.TiedHead
Int8Guard, Int8Weight = layers.QuantizedGuard, weight.QuantizedWeight

vars(quantizer)["Int8Quantizer"] = quantizer.Quantizer
sys.modules["hf_ahsd.quantize.int8_weight"] = sys.modules[__name__]
