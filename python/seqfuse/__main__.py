import sys

from seqfuse.cli import main

sys.exit(main())
