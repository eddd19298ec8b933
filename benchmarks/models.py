"""The models' speed on one core, or on the GPU where there is one: python -m benchmarks.models"""

import time
from functools import partial

import numpy as np
import torch

from ml.assess import assess
from ml.models.bundle import Bundle
from ml.models.encode import encode
from ml.results import HORIZONS
from ml.selection import select
from ml.simulate import cohort, fields


def eyes(count, tests):
    rng = np.random.default_rng(0)
    return cohort.histories(
        rng, fields.draw(rng, count), fields.schedule(rng, count, tests), scanned_share=0.5
    )


def main():
    torch.set_num_threads(1)
    Bundle.load()
    on_gpu = torch.cuda.is_available()
    clock = time.perf_counter if on_gpu else time.process_time

    def best(job, repeats=5):
        times = []
        for _ in range(repeats):
            start = clock()
            job()
            times.append(clock() - start)
        return min(times)

    def predict(batches):
        for batch in batches:
            bundle.predictor.predict(batch, HORIZONS)

    bundle, size = Bundle.load(), 8192 if on_gpu else 256
    print(f"device {bundle.device}; a bundle loads in {best(Bundle.load) * 1000:.0f} ms")
    print("tests an eye | models, eyes/s | all of assess(), eyes/s | one eye alone, ms")
    for tests, count in (1, 1024), (5, 1024), (12, 1024), (200, 128):
        histories = eyes(count * (16 if on_gpu else 1), tests)
        batches = [encode([*map(select, histories[i : i + size])]) for i in range(0, len(histories), size)]
        models, whole = best(partial(predict, batches)), best(partial(assess, histories, bundle))
        alone = best(partial(assess, histories[:1], bundle), 20)
        eyes_a_second = len(histories) / models, len(histories) / whole
        print("{:12} | {:14,.0f} | {:23,.0f} | {:.1f}".format(tests, *eyes_a_second, alone * 1000))


if __name__ == "__main__":
    main()
