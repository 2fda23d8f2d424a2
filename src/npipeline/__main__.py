"""Runs the command for `python -m npipeline`."""

from npipeline.cli import main

if __name__ == "__main__":
    main(prog_name="npipeline")
