"""Says its id and its parent's, and then runs each line of its input as a command. Both are in JSON."""

import json
import os
import subprocess
import sys

print(json.dumps([os.getpid(), os.getppid()]), flush=True)
for line in sys.stdin:
    try:
        done = subprocess.run(json.loads(line), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
        print(json.dumps([done.returncode, done.stdout, done.stderr]), flush=True)
    except subprocess.TimeoutExpired as error:
        print(json.dumps([-1, str(error.stdout), str(error)]), flush=True)
