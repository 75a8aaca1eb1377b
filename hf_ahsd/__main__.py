"""`python -m hf_ahsd`, which is also how launchers start the command."""

import sys

from hf_ahsd.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
