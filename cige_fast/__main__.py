import sys

from cige_fast.cli import main

sys.exit(main())
