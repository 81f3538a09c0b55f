"""``python -m torchrl_devicekit``, the same as ``devicekit``."""

import sys

from torchrl_devicekit.cli import main

if __name__ == "__main__":
    sys.exit(main())
