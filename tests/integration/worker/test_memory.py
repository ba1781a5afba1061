import subprocess
import sys

from tests.support.tiny_models import tiny_model

# In a process of its own, because the libraries size their caches once.
EVERY_BATCH_SIZE = """
import sys, pathlib, psutil
from node_runtime.worker.model_runner import ModelRunner
from node_runtime.settings import EngineSettings
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.platforms.cpu import linear
from node_runtime.scheduler.output import BlockWrite, SlotLoad, SchedulerOutput

linear._MOST_PLAIN_ELEMENTS = 0  # so that even this model's weights go to oneDNN
runner = ModelRunner(pathlib.Path(sys.argv[1]), EngineSettings(kv_blocks=16, threads=1))
for count in range(1, 201):
    load, table = SlotLoad(0, [5] * count, count, SamplingSpec(), 0), BlockWrite(0, 0, range(16))
    step = dict(slots=[0], starts=[0], counts=[count], sample_rows=[0], sample_slots=[0])
    runner.launch(SchedulerOutput(loads=[load], block_writes=[table], **step)).result()
    if count in (40, 200):
        print(psutil.Process().memory_info().rss >> 20)
"""


def test_new_batch_sizes_do_not_grow_a_cpu_node():
    printed = subprocess.check_output([sys.executable, "-c", EVERY_BATCH_SIZE, tiny_model()], text=True)
    early, late = map(int, printed.split())
    assert late - early < 30
