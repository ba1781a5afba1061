"""What the front end loads."""

import subprocess
import sys

from tests.support.tiny_models import tiny_model


def test_a_coordinator_reads_its_tokenizer_without_loading_torch():
    program = (
        "import sys, pathlib; from coordinator.frontend.tokenizer import ModelTokenizer;"
        "print(ModelTokenizer(pathlib.Path(sys.argv[1])).vocab_size, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program, tiny_model()], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("512 False\n", "")
