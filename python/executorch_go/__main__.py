import sys

from executorch_go._cli import main

sys.exit(main())
