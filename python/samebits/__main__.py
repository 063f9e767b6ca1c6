import sys

from _samebits_command import main

sys.exit(main())
