"""Print what ONNX Runtime costs, in CPU time on one thread: onnx_runtime.py MODEL FEED.npz"""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime


def timed(task):
    start = time.process_time()
    return task(), time.process_time() - start


options = onnxruntime.SessionOptions()
options.intra_op_num_threads = options.inter_op_num_threads = 1
feed, memory = dict(np.load(sys.argv[2])), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
session, load = timed(lambda: onnxruntime.InferenceSession(sys.argv[1], options))
first, *later = (timed(lambda: session.run(None, feed))[1] for _ in range(16))
found = {
    "size_bytes": Path(sys.argv[1]).stat().st_size,
    "load_seconds": load,
    "first_request_seconds": first,
    "latency_seconds": statistics.median(later),
    "memory_bytes": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) * 1024,
}
print(json.dumps(found))
