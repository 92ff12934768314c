"""A program that compiles the grammar on its standard input, to show that this ends and does not crash.

llguidance follows references by recursion, and a long chain of them overflows the stack. It imports nothing of ours,
so that it starts quickly. It prints why a grammar is refused, as the rest of such a one has not been tried.
"""

import re
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 1 << 20  # less than any thread of the server has


def _compile(source: str) -> None:
    source = re.sub(r"<\[\d+\]>", "<[0]>", source)  # a vocabulary of bytes lacks the model's tokens
    matcher = LLMatcher(LLTokenizer("byte"), source, log_level=0)
    sys.stdout.buffer.write(matcher.get_error().encode())
    matcher.compute_bitmask()


if __name__ == "__main__":
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()
