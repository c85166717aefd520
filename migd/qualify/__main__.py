import sys

from migd.qualify.run import main

sys.exit(main(sys.argv[1:]))
