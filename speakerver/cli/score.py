"""The `score` command."""

from pathlib import Path

import click

from speakerver.cli import options
from speakerver.cli.eer import print_note
from speakerver.errors import InputError


@click.command()
@click.argument("trials", type=options.PATH)
@click.option("--out", type=options.PATH, required=True, help="The file to write the scores to.")
@click.option("--decisions", is_flag=True, help="Add accept, reject or no-decision to each line.")
@click.option("--prompts", type=options.PATH, help="Lines of <recording> <digits>; also require those digits.")
@click.option("--recordings", type=options.PATH, help="The audio or Kaldi directory. Default: that of TRIALS.")
@click.option("--columns", metavar="NAMES", help="The list's columns, as in 'label,speaker,-,recording'.")
@options.far_option
@options.add_model_options
@options.channel_option
@options.scheduler_option
@options.store_option
@options.json_option
def score(
    trials: Path,
    out: Path,
    decisions: bool,
    prompts: Path | None,
    recordings: Path | None,
    columns: str | None,
    far: float,
    model: str | None,
    encoder: str | None,
    channel: int | None,
    scheduler: str | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Score a list of <speaker> <recording> [target|nontarget].

    Writes <speaker> <recording> <score> in the same order, with -inf for no decision. A list of
    pairs of recordings, as VoxCeleb has, needs no store: the first of each pair is enrolled.
    """
    import numpy as np

    from speakerver import output
    from speakerver.datasets.transcripts import read_transcripts
    from speakerver.evaluation.lists.records import DECISIONS
    from speakerver.evaluation.lists.trials import read_trial_list
    from speakerver.evaluation.lists.writing import write_list
    from speakerver.evaluation.scoring import TrialResults, score_in_store, score_pairs
    from speakerver.verifier import Verifier

    claims = read_trial_list(trials, recordings, columns=columns)
    output.check_output(out, output.SCORES, inputs=[trials, prompts])
    results, all_indices = TrialResults(len(claims)), np.arange(len(claims))
    with Verifier(store, model, encoder=encoder) as verifier:
        if not claims.is_pair_list:
            for name in claims.speakers:  # fail early on an unknown name
                verifier.show(name)
            transcripts = None if prompts is None else read_transcripts(prompts, claims.clips.values())
            for batch in score_in_store(
                verifier.store, claims, all_indices, far=far, prompts=transcripts, channel=channel, scheduler=scheduler
            ):
                results.record_verdicts(*batch)
        elif prompts is not None:
            raise InputError(f"{trials} is a pair list, and `prompts` needs speakers enrolled with their digits")
        else:
            print_note(f"{trials} is a pair list. Error rates are higher with one enrollment recording than with 10 s.")
            for name, indices, verdicts in score_pairs(
                verifier.model, claims, all_indices, far=far, channel=channel, scheduler=scheduler
            ):
                if isinstance(verdicts, str):
                    print_note(f"no decision for the pairs of {name}: {verdicts}")
                else:
                    results.record_verdicts(indices, verdicts)
                if any(claims.clips[test] == claims.clips[name] for _, test in claims.select(indices)):
                    print_note(f"{name} is paired with itself")
    with output.write_atomically(out, output.SCORES) as temporary_file:
        write_list(temporary_file, results.generate_rows(claims, all_indices, with_decisions=decisions))
    counts = {decision: results.count_decisions(decision) for decision in DECISIONS}
    if as_json:
        options.print_json(
            {"out": str(out), "trials": len(claims), "thresholds": sorted(results.thresholds), "decisions": counts}
        )
    else:
        summary = ", ".join(f"{count:,} {decision}" for decision, count in counts.items())
        click.echo(f"Wrote {len(claims):,} scores to {out}: {summary}", err=True)
