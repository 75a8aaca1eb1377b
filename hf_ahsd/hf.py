"""Opens the pickles of enabled models that 0.3.0 and earlier releases wrote."""

import sys

from hf_ahsd.frontend.routes import enable

sys.modules[f"{__name__}.enable"] = enable
