"""A measured process: it answers each line of JSON, `[module:function, arguments]`, with another.

It needs only the standard library, since it also runs in the peers' environments.
"""

import json
import os
import pkgutil
import resource
import sys


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not pass for an answer.
    for line in sys.stdin:
        function, arguments = json.loads(line)
        found = pkgutil.resolve_name(f"benchmarks.{function}")(**arguments) or {}
        peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        print(json.dumps({"megabytes": peak * 1024 / 1e6} | found), file=answers, flush=True)


if __name__ == "__main__":
    serve()
