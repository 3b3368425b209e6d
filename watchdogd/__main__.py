import sys

from watchdogd.commands import main

sys.exit(main())
