from kvrelay.cli.main import run

run()
