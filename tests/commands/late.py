"""`stretto.train`, with rank 1 two seconds late."""

import os
import time

from stretto.train import command

if __name__ == "__main__":
    time.sleep(2 * int(os.environ["RANK"]))
    command.main()
