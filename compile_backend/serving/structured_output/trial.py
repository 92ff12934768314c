"""A program that compiles the grammar on its standard input, to show that this ends and does not crash.

llguidance follows references by recursion, and a long chain of them overflows the stack. It imports nothing of ours,
so that it starts quickly.
"""

import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 1 << 20  # less than any thread of the server has

if __name__ == "__main__":
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    source = sys.stdin.read()
    threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()).start()
