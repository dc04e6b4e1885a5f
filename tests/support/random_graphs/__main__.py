import sys

import onnx

from tests.support.random_graphs import check, check_all, generate

first, last = int(sys.argv[1]), int(sys.argv[-1])
if first == last:
    print(onnx.printer.to_text(generate(first).model()))
    print(check(first))
else:
    counts, failures = check_all(range(first, last + 1))
    for seed, message in failures.items():
        print(seed, message)
    print(dict(counts), f"{len(failures)} failed")
    sys.exit(bool(failures))
