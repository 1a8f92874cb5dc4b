"""Measure the speed of every job, and write reports/speed.md. Run it on an idle machine.

    python scripts/benchmarks/benchmark_speed.py SPEECH --peer-python PEERS/bin/python --campplus campplus.onnx

With SECTION arguments, only those sections of the report are measured and replaced. All take about 45 minutes and
15 GB of temporary space. They need psutil, espeak-ng, PostgreSQL's programs and FANN (Debian's libfann-dev).
"""

import argparse
import compileall
import os
import re
import tempfile
from pathlib import Path

from speed import audio, eer, features, kernels, peers, service, store_size, streams
from speed.timing import BenchmarkConfig

import speakerver
from speakerver.evaluation.report.markdown import describe_machine, write_page

REPORT_FILE = Path(__file__).parents[2] / "reports/speed.md"
# The title of each section, and the function that returns its paragraphs.
SECTIONS = {
    "peers": ("Beside the peers", peers.measure_section),
    "store-size": ("Large stores", store_size.measure_section),
    "features": ("Other features", features.measure_section),
    "service": ("Service", service.measure_section),
    "streams": ("Streams", streams.measure_section),
    "kernels": ("Training kernels", kernels.measure_section),
    "audio": ("Decoding", audio.measure_section),
    "eer": ("Error rates", eer.measure_section),
}
INTRODUCTION = (
    "Written by `scripts/benchmarks/benchmark_speed.py`. The model is `small` unless a row says `large`. The machine "
    "is virtual and its speed drifts, so compare times only within a section."
)


def replace_section(title: str, paragraphs: list[str]) -> None:
    report = REPORT_FILE.read_text(encoding="utf-8") if REPORT_FILE.exists() else ""
    bodies = dict(re.findall(r"^## (.+?)\n+(.*?)\s*(?=^## |\Z)", report, re.MULTILINE | re.DOTALL))
    bodies[title] = "\n\n".join([f"On {describe_machine('onnxruntime')}.", *paragraphs])
    print(bodies[title], flush=True)
    sections = (f"## {name}\n\n{bodies[name]}" for name, _ in SECTIONS.values() if name in bodies)
    write_page(REPORT_FILE, "# Speed", INTRODUCTION, *sections)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech_directory", type=lambda path: Path(path).resolve())
    parser.add_argument("sections", nargs="*", choices=SECTIONS, metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--peer-python", required=True, help="an interpreter that can run SPEECH/../bench/peer.py")
    parser.add_argument("--campplus", required=True, help="CAM++ as ONNX, for the peer and for `large`")
    args = parser.parse_intermixed_args()
    os.environ["SPEAKERVER_DEFAULT_MODEL"] = "small"
    compileall.compile_dir(Path(speakerver.__file__).parent, quiet=1)  # as pip does for a wheel, and did for the peers
    for name in args.sections or SECTIONS:
        title, measure_section = SECTIONS[name]
        with tempfile.TemporaryDirectory() as directory:
            config = BenchmarkConfig(args.speech_directory, Path(directory), args.peer_python, args.campplus)
            replace_section(title, measure_section(config))


if __name__ == "__main__":
    main()
