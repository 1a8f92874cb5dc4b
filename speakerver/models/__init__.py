"""Models and profiles as data, and their serialization."""

from pathlib import Path

DATA_DIRECTORY = Path(__file__).parent / "data"
