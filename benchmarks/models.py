"""The models' speed on one core, or on the GPU where there is one: python -m benchmarks.models

"Models" is from packed histories in the host's memory to every prediction back there, both copies included.
The process is set up as a worker's is. On a GPU, each prediction is also compared with the CPU's, unrounded.
"""

import sys
import time
from functools import partial

import numpy as np
import torch

from ml.assess import EYES_AT_ONCE, assess
from ml.models.bundle import ModelBundle, best_device
from ml.models.encode import encode
from ml.results import HORIZONS
from ml.selection import select
from ml.simulate import cohort, fields
from workers.worker import tune_process

TOLERANCE = 1e-6  # in each prediction's own unit: dB, dB a year, um or a probability


def eyes(count, tests):
    rng = np.random.default_rng(0)
    return cohort.histories(
        rng, fields.draw(rng, count), fields.schedule(rng, count, tests), scanned_share=0.5
    )


def difference(ours, theirs):
    """The largest over every part of two predictions. A NaN in one alone makes it NaN."""
    pairs = zip(ours, theirs, strict=True)
    return np.max([np.abs(a - b)[~(np.isnan(a) & np.isnan(b))].max(initial=0) for a, b in pairs])


def main():
    torch.set_num_threads(1)
    on_cpu = ModelBundle.load(device="cpu").predictor
    tune_process()
    on_gpu = torch.cuda.is_available()

    def best(job, repeats=5):
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            job()
            times.append(time.perf_counter() - start)
        return min(times)

    def predict(batches):
        for batch in batches:
            bundle.predictor.predict(batch, HORIZONS)

    bundle, size = ModelBundle.load(), EYES_AT_ONCE[best_device()]
    print(f"device {bundle.device}; a bundle loads in {best(ModelBundle.load) * 1000:.0f} ms")
    print("tests an eye | models, eyes/s | all of assess(), eyes/s | one eye alone, ms")
    for tests, count in (1, 1024), (5, 1024), (12, 1024), (200, 128):
        histories = eyes(count * (16 if on_gpu else 1), tests)
        batches = [encode([*map(select, histories[i : i + size])]) for i in range(0, len(histories), size)]
        models, whole = best(partial(predict, batches)), best(partial(assess, histories, bundle))
        alone = best(partial(assess, histories[:1], bundle), 20)
        eyes_a_second = len(histories) / models, len(histories) / whole
        print("{:12} | {:14,.0f} | {:23,.0f} | {:.1f}".format(tests, *eyes_a_second, alone * 1000))
        if on_gpu:
            apart = difference(*(one.predict(batches[0], HORIZONS) for one in (bundle.predictor, on_cpu)))
            print(f"{'':12} | at most {apart:.1e} from the CPU; the tolerance is {TOLERANCE:.0e}")
            if not apart <= TOLERANCE:
                sys.exit("The GPU's predictions are not the CPU's.")


if __name__ == "__main__":
    main()
