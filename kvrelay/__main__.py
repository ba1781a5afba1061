"""The `kvrelay` command's process."""

import atexit
import gc

from kvrelay.launch.importing import lasting_imports


def main() -> None:
    with lasting_imports():
        from kvrelay.cli.main import run
    atexit.register(gc.freeze)  # or the interpreter goes over all that a command imported later, to free it
    run()


if __name__ == "__main__":
    main()
