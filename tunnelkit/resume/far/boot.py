"""The first code that the gateway runs. It makes modules of the sources that follow on stdin, and writes no file."""

import __future__

import json
import sys
import types

if __name__ == "__main__":
    for name, source in json.loads(sys.stdin.buffer.readline()):
        module = sys.modules[name] = types.ModuleType(name)
        # The flag leaves annotations unevaluated, because they may use the syntax of a later Python.
        exec(compile(source, name, "exec", __future__.annotations.compiler_flag), vars(module))
    sys.modules["tunnelkit.resume.far.daemon"].main()
