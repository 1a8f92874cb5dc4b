"""The `evaluate` command."""

from pathlib import Path

import click

from speakerver.cli import options
from speakerver.cli.eer import add_report_options, print_report


@click.command()
@click.argument("source", type=options.PATH, metavar="DIRECTORY")
@click.option("--out", type=options.PATH, required=True, help="The directory for the scores and the report.")
@click.option(
    "--trials", type=options.PATH, help="A trial or pair list, relative to DIRECTORY. Default: DIRECTORY/trials."
)
@click.option("--enroll", type=options.PATH, help="The enrollment recordings. Default: DIRECTORY/enroll.")
@click.option("--columns", metavar="NAMES", help="The trial list's columns, as in 'speaker,recording,-,label'.")
@click.option(
    "--prompts",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Enroll with digits, and run each trial with a correct and a wrong prompt. Default FILE: DIRECTORY/text.",
)
@click.option("--auto", is_flag=True, help="Enroll with AutoMLP.")
@options.add_model_options
@options.far_option
@options.name_pattern_option
@options.channel_option
@options.scheduler_option
@add_report_options
@options.json_option
def evaluate(
    source: Path,
    out: Path,
    trials: Path | None,
    enroll: Path | None,
    columns: str | None,
    prompts: str | None,
    auto: bool,
    model: str | None,
    encoder: str | None,
    far: float,
    name_pattern: str | None,
    channel: int | None,
    scheduler: str | None,
    by: tuple[str, ...],
    p_target: tuple[float, ...],
    c_miss: float,
    c_fa: float,
    seed: int,
    title: str | None,
    as_json: bool,
) -> None:
    """Measure the error rates on a directory of recordings.

    DIRECTORY has enroll/, test/ and optionally a list named trials; or it has one subdirectory per speaker,
    and is split by session or recording. A temporary store is used.
    """
    from rich.console import Console
    from rich.text import Text

    from speakerver.evaluation import experiment
    from speakerver.evaluation.metrics.rates import Costs
    from speakerver.models.model import DEFAULT
    from speakerver.models.registry import resolve_model

    # Load the default model only after DIRECTORY has been validated.
    resolved_model = resolve_model(model or DEFAULT, encoder) if model or encoder else None
    with Console(stderr=True).status("Reading the data set") as status:
        report = experiment.evaluate(
            source,
            out,
            model=resolved_model,
            trials=trials,
            enroll=enroll,
            columns=columns,
            by=by,
            prompts=prompts or prompts is not None,
            name_pattern=name_pattern,
            far=far,
            costs=[Costs(prior, c_miss, c_fa) for prior in dict.fromkeys(p_target)],
            auto=auto,
            channel=channel,
            seed=seed,
            scheduler=scheduler,
            title=title,
            progress=lambda message: status.update(Text(message)),
        )
    print_report(report, out, by, as_json=as_json)
