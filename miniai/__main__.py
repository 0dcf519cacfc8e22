"""`python -m miniai` is the `miniai` command."""

import sys

from miniai.baselines.cli import main

sys.exit(main())
