"""The public API: enroll, verify and identify speakers against one store."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Self

from speakerver import parallel, pipeline
from speakerver.arrays import FloatArray
from speakerver.audio import MAX_SECONDS, MAX_STREAM_SECONDS, SAMPLE_RATE
from speakerver.audio.clip import Clip
from speakerver.audio.decode import Audio, describe_audio
from speakerver.audio.live import LiveAudio
from speakerver.audio.waveform import DecodeOptions
from speakerver.enrollment.request import EnrollmentRequest
from speakerver.errors import AudioError, InputError, ModelError, SpeakerChangedError, UnknownSpeakerError
from speakerver.models.calibration import DEFAULT_FAR
from speakerver.models.model import Model
from speakerver.models.names import build_profile_key
from speakerver.models.profile import SpeakerInfo, normalize_name
from speakerver.models.registry import load_default_model
from speakerver.operations import audit
from speakerver.operations.arguments import (
    Texts,
    align_texts,
    collect_recordings,
    normalize_watchlist,
    parse_prompt,
    validate_far,
)
from speakerver.operations.consent import create_consent
from speakerver.operations.duplicates import DuplicateDetector
from speakerver.operations.embedding import embed_waveform
from speakerver.operations.enrollment import (
    EnrollmentContext,
    Enrolment,
    create_requests,
    enroll_batch,
    enroll_speaker,
    select_conflict_policy,
)
from speakerver.operations.live_enrollment import check_enrollable
from speakerver.operations.model_selection import find_model, find_outdated_models
from speakerver.operations.profile_cache import ProfileCache, create_changed_error
from speakerver.operations.scoring import score_trials
from speakerver.operations.upgrade import upgrade_speakers
from speakerver.results import Identification, Verdict
from speakerver.store.profiles import ProfileEntry, Store
from speakerver.store.timestamps import format_timestamp
from speakerver.streaming.analysis import AnalysisTask, TaskResult
from speakerver.streaming.decoder import PromptDecoder, StreamDecoder, VoiceDecoder
from speakerver.streaming.enrollment import (
    DEFAULT_SPEECH_SECONDS,
    MAX_ENROLLMENT_SECONDS,
    EnrollmentDecoder,
    EnrollmentStream,
)
from speakerver.streaming.monitor import MAX_MONITOR_SECONDS, MonitorDecoder
from speakerver.streaming.stream import Stream

if TYPE_CHECKING:
    from speakerver.evaluation.calibration import CalibrationReport

type PathLike = str | os.PathLike[str]


class Verifier:
    """Enrolls, verifies and identifies the speakers of one store.

    An instance is thread-safe, and sees changes by other processes immediately. Use it as a context manager, or call
    `close`.

    Methods that take audio accept a path, a binary file object, a file's bytes, or a NumPy array. They share these
    parameters:

    - `sample_rate`: the sample rate in Hz of an array, for which it is required.
    - `channel`: the channel to use, counted from 1. By default it is selected automatically.
    - `max_seconds`: the maximum duration of a recording.
    - `far`: the target false-accept rate, in (0, 0.5], which determines the threshold.

    Args:
        store: A SQLite file or a PostgreSQL address. The default is `SPEAKERVER_STORE`, or else a file in the user data
            directory. The first enrollment creates the store.
        model: The model of a new store: "large", "small", "paper" or a model file. A store keeps its own copy. None
            and "default" select the store's model, or else "large", or "small" if the download of its encoder fails.
        encoder: A local ONNX file of CAM++ for the model "large", in place of the download.

    Raises:
        ModelError: `model` or `encoder` cannot be loaded.

    Examples:
        >>> with Verifier("speakers.db") as verifier:
        ...     enrollment = verifier.enroll("ana", ["ana-1.wav", "ana-2.wav"])
        ...     verifier.verify("ana", "call.wav").decision
        'accept'
    """

    def __init__(
        self, store: PathLike | None = None, model: Model | PathLike | None = None, *, encoder: PathLike | None = None
    ) -> None:
        self.store = Store(store)
        self._requested_model = find_model(self.store, model, encoder)
        self.is_model_checked = False  # once true, a later upgrade of the store is followed without an error
        self.default_model: Model | None = None  # if set, it replaces `load_default_model` for a store without a model
        self._cache = ProfileCache(self.store)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the store's database connections."""
        self.store.close()

    @property
    def model(self) -> Model:
        """The model of new enrollments. Existing profiles are scored with the model that they were enrolled on.

        Raises:
            ModelError: The constructor's `model` is not one of the store's.
        """
        stored, requested = self.store.get_enrollment_model(), self._requested_model
        if (
            stored
            and requested
            and requested.hash != stored.hash
            and requested.hash not in self.store.list_model_hashes()
        ):
            if self.is_model_checked:
                return stored
            raise ModelError(
                f"{self.store}: this store was created with another model than {requested}; "
                "omit `model`, use another store, or run 'speakerver upgrade'"
            )
        self.is_model_checked |= stored is not None
        return (
            self.store.apply_site_calibration(requested)
            if requested
            else stored or self.default_model or load_default_model()
        )

    def enroll(
        self,
        name: str,
        recordings: Audio | Iterable[Audio],
        *,
        texts: Texts | None = None,
        add: bool = False,
        replace: bool = False,
        allow_voice_only: bool = False,
        auto: bool = False,
        force: bool = False,
        watchlist: str | None = None,
        consent: str | None = None,
        consent_time: datetime | str | None = None,
        sample_rate: float | None = None,
        channel: int | None = None,
        max_seconds: float = MAX_SECONDS,
    ) -> Enrolment:
        """Enroll one speaker.

        Args:
            name: The speaker's name, of 1 to 200 characters.
            recordings: One or more recordings or directories. At least 8 s of speech in total are recommended.
            texts: The digits spoken in each recording, in the same order or as a mapping by path. Verification with
                `prompt` requires them.
            add: Add the recordings to the speaker's profile, if one exists.
            replace: Replace the speaker's profile, if one exists.
            allow_voice_only: Allow `replace` without `texts` for a speaker who is verified by challenge.
            auto: Select the hidden size and the learning rate limits of the MLPs by AutoMLP.
            force: Use every recording, without checking who speaks in it.
            watchlist: Enroll the voice as an entry of this watchlist, not as a speaker. An entry cannot be claimed,
                and a voice that matches one is rejected with the code "watchlist-match".
            consent: The operator's reference to the speaker's consent, of 1 to 200 characters. It is stored with the
                profile: `add` keeps the earlier one unless it is given, and `replace` does not.
            consent_time: When the consent was given, as a datetime or in ISO 8601; UTC without an offset. The default
                is now.
            sample_rate, channel, max_seconds: See `Verifier`.

        Returns:
            The profile's speech duration and missing digits, a message for each unused recording, and the other
            speakers and the watchlist entry that have this voice.

        Raises:
            SpeakerExistsError: `name` is already enrolled, and neither `add` nor `replace` is set.
            AudioError: The recordings have too little usable speech.
            InputError: An argument is invalid, or the recordings contain another speaker or do not match `texts`.
            OptedOutError: `name` has opted out. It is an `InputError`.
            SpeakerChangedError: With `add`, the profile was deleted or replaced during the call.
        """
        audio, options = collect_recordings(recordings), DecodeOptions(sample_rate, channel, max_seconds)
        request = EnrollmentRequest(
            normalize_name(name),
            audio,
            align_texts(audio, texts),
            options,
            auto=auto,
            force=force,
            allow_voice_only=allow_voice_only,
        )
        policy = select_conflict_policy(add=add, replace=replace)
        return enroll_speaker(
            self.store, self.model, request, policy, self._create_context(watchlist, consent, consent_time)
        )

    def enroll_stream(
        self,
        name: str,
        *,
        sample_rate: float,
        encoding: str | None = None,
        speech_seconds: float = DEFAULT_SPEECH_SECONDS,
        max_seconds: float = MAX_ENROLLMENT_SECONDS,
        add: bool = False,
        replace: bool = False,
        allow_voice_only: bool = False,
        auto: bool = False,
        force: bool = False,
        consent: str | None = None,
        consent_time: datetime | str | None = None,
    ) -> EnrollmentStream[Enrolment]:
        """Start enrolling one speaker from mono audio that arrives in chunks.

        Args:
            name, add, replace, allow_voice_only, auto, force, consent, consent_time: See `enroll`.
            sample_rate, encoding, max_seconds: See `stream`.
            speech_seconds: The duration of speech, from 10 to 60, at which the stream ends and is enrolled.

        Returns:
            A stream whose `feed` returns the result as soon as there is one, and whose `finish` ends the audio. Both
            raise as `enroll` does, and `AudioError` if the audio ends with under 8 s of speech, unless `add` is set.

        Raises:
            SpeakerExistsError, OptedOutError: See `enroll`.
        """
        decoder = EnrollmentDecoder(LiveAudio(sample_rate, max_seconds, encoding), speech_seconds, add=add)
        check_enrollable(self.store, name, add=add, replace=replace, consent=consent, consent_time=consent_time)
        enroll = functools.partial(
            self.enroll,
            name,
            sample_rate=SAMPLE_RATE,
            add=add,
            replace=replace,
            allow_voice_only=allow_voice_only,
            auto=auto,
            force=force,
            consent=consent,
            consent_time=consent_time,
        )
        return EnrollmentStream(decoder, self.model, enroll)

    def enroll_many(
        self,
        speakers: Mapping[str, Sequence[Clip]],
        *,
        transcripts: Mapping[Clip, str] | None = None,
        add: bool = False,
        replace: bool = False,
        allow_voice_only: bool = False,
        resume: bool = False,
        auto: bool = False,
        force: bool = False,
        watchlist: str | None = None,
        consent: str | None = None,
        consent_time: datetime | str | None = None,
        channel: int | None = None,
        scheduler: str | None = None,
    ) -> Iterator[Enrolment]:
        """Enroll several speakers in parallel, as the result is iterated.

        Args:
            speakers: The recordings of each speaker, by name.
            transcripts: The digits spoken in each recording.
            add, replace, allow_voice_only, auto, force, watchlist, consent, consent_time, channel: See `enroll`.
            resume: Skip speakers who are already enrolled.
            scheduler: The address of a Dask scheduler. By default, all local cores are used.

        Returns:
            An iterator of results in the order of `speakers`. A failed speaker does not stop the others.
        """
        requests = create_requests(
            speakers, transcripts, channel=channel, auto=auto, force=force, allow_voice_only=allow_voice_only
        )
        policy = select_conflict_policy(add=add, replace=replace, resume=resume)
        return enroll_batch(
            self.store, self.model, requests, policy, scheduler, self._create_context(watchlist, consent, consent_time)
        )

    def enroll_folder(
        self,
        folder: PathLike,
        *,
        text: PathLike | None = None,
        add: bool = False,
        replace: bool = False,
        allow_voice_only: bool = False,
        resume: bool = False,
        force: bool = False,
        watchlist: str | None = None,
        consent: str | None = None,
        consent_time: datetime | str | None = None,
    ) -> list[Enrolment]:
        """Enroll each subdirectory of `folder` as a speaker with that name.

        Args:
            folder: The directory of speakers.
            text: A file of `<recording> <digits>` lines.
            add, replace, allow_voice_only, force, watchlist, consent, consent_time: See `enroll`.
            resume: Skip speakers who are already enrolled.

        Returns:
            A result for each speaker. A failed speaker does not stop the others, so check `status` and `error`.

        Raises:
            SpeakerExistsError: A speaker is already enrolled, and none of `add`, `replace` and `resume` is set.
        """
        from speakerver.datasets.speakers import find_speakers
        from speakerver.datasets.transcripts import find_enrollment_transcripts

        speakers = find_speakers(Path(folder))
        transcripts = find_enrollment_transcripts(Path(folder), Path(text) if text else None, chain(*speakers.values()))
        return list(
            self.enroll_many(
                speakers,
                transcripts=transcripts,
                add=add,
                replace=replace,
                allow_voice_only=allow_voice_only,
                resume=resume,
                force=force,
                watchlist=watchlist,
                consent=consent,
                consent_time=consent_time,
            )
        )

    def upgrade(
        self,
        folder: PathLike,
        model: Model | PathLike | None = None,
        *,
        encoder: PathLike | None = None,
        force: bool = False,
        watchlist: str | None = None,
        channel: int | None = None,
    ) -> list[Enrolment]:
        """Re-enroll speakers on another model, which also becomes the model of new enrollments.

        Speakers keep their ids, digits, consent, locks and audit history. Those already on the model are skipped.

        Args:
            folder: A directory with one subdirectory of recordings per speaker.
            model: The new model. The default is the successor of the store's model.
            encoder, channel: See `Verifier`.
            force: Skip the checks that the recordings verify against the old profile and have sufficient speech.
            watchlist: Upgrade the entries of this watchlist, not speakers.

        Returns:
            A result for each speaker in `folder`.

        Raises:
            UnknownSpeakerError: The store has no speakers.
        """
        from speakerver.datasets.speakers import find_speakers

        return list(
            upgrade_speakers(
                self.store,
                find_speakers(Path(folder)),
                model,
                encoder,
                force=force,
                channel=channel,
                watchlist=watchlist,
            )
        )

    def calibrate(
        self,
        source: PathLike,
        *,
        far: float = DEFAULT_FAR,
        enroll: PathLike | None = None,
        columns: str | None = None,
        name_pattern: str | None = None,
        channel: int | None = None,
        dry_run: bool = False,
        progress: Callable[[str], object] = lambda message: None,
    ) -> list[CalibrationReport]:
        """Fit the scale, offset and thresholds of the scores to labeled recordings, and save them in the store.

        Args:
            source: A trial list, or a directory with one subdirectory per speaker.
            far, channel: See `Verifier`.
            enroll: The enrollment recordings of a trial list's speakers. The default is the directory enroll/ next to
                the list, or else the store's profiles.
            columns: The column names of the trial list, as in "speaker,recording,-,label".
            name_pattern: A template that extracts speakers from file names, as in "{digit}_{speaker}_{take}".
            dry_run: Return the reports without changing the store.
            progress: A function that is called with each progress message.

        Returns:
            A report for each of the store's models, with the error rates before and after.

        Raises:
            InputError: There are too few trials for `far`. The store is unchanged.
        """
        from speakerver.evaluation.calibration import calibrate_model
        from speakerver.evaluation.site_trials import score_site_trials

        validate_far(far)
        scored = score_site_trials(
            self.store,
            lambda: self.model,
            Path(source),
            enroll=Path(enroll) if enroll else None,
            columns=columns,
            name_pattern=name_pattern,
            channel=channel,
            progress=progress,
        )
        reports = [calibrate_model(model_trials, far) for model_trials in scored]
        if not dry_run:
            self.store.save_site_calibrations({report.model_hash: report.calibration for report in reports}, self.model)
        return reports

    def undo_calibration(self) -> bool:
        """Revert `calibrate`. Return False if the store was not calibrated."""
        return self.store.delete_site_calibrations()

    def verify(
        self,
        name: str,
        audio: Audio,
        *,
        far: float = DEFAULT_FAR,
        prompt: str | Sequence[int] | None = None,
        fresh: bool = False,
        sample_rate: float | None = None,
        channel: int | None = None,
        max_seconds: float = MAX_SECONDS,
    ) -> Verdict:
        """Verify that the speaker in `audio` is `name`.

        Args:
            name: The claimed speaker.
            audio, far, sample_rate, channel, max_seconds: See `Verifier`.
            prompt: Digits that `audio` must contain, as a string or a sequence of integers.
            fresh: Reject replays: audio that was enrolled, or was accepted with `fresh` before.

        Returns:
            The verdict, which is true only if it accepts. With too little speech, its decision is "no-decision".

        Raises:
            UnknownSpeakerError: `name` is not enrolled.
            AudioError: `audio` cannot be decoded, or exceeds `max_seconds`.
            InputError: `name`, `far` or `prompt` is invalid.
            SpeakerChangedError: The profile was deleted or replaced during the call.
        """
        digits = None if prompt is None else parse_prompt(prompt)
        entry, options = self._read_entry(name), DecodeOptions(sample_rate, channel, max_seconds)
        verdict = self.verify_entry(entry, audio, far=validate_far(far), prompt=digits, fresh=fresh, options=options)
        self._commit_verdict(entry, verdict)
        return verdict

    def verify_entry(
        self,
        entry: ProfileEntry,
        audio: Audio,
        *,
        far: float,
        prompt: str | None,
        options: DecodeOptions,
        fresh: bool = False,
    ) -> Verdict:
        """Return the verdict on `audio` for the profile of `entry`.

        Unlike `verify`, this does not detect concurrent changes: call `check_unchanged` before acting on an acceptance.
        """
        claim = self._cache.get_claim(entry, with_digits=prompt is not None, fresh=fresh)
        with parallel.limit_blas_threads():
            return pipeline.verify_waveform([claim], options.load(audio), far, prompt)[0]

    def stream(
        self,
        name: str,
        *,
        sample_rate: float,
        far: float = DEFAULT_FAR,
        prompt: str | Sequence[int] | None = None,
        fresh: bool = False,
        monitor: bool = False,
        encoding: str | None = None,
        max_seconds: float = MAX_STREAM_SECONDS,
    ) -> Stream:
        """Start verifying mono audio that arrives in chunks.

        Args:
            name, prompt, fresh: See `verify`.
            sample_rate: The sample rate of the chunks, in Hz.
            far: The target false-accept rate of the whole stream, over all its stages.
            monitor: After an acceptance, continue for up to an hour, and report a speaker change in the stream's
                `monitor_result`. `max_seconds` then limits only the audio for the verdict.
            encoding: "s16le", "mulaw" or "alaw", for chunks that are bytes.
            max_seconds: The duration of audio after which the stream ends.

        Returns:
            A stream whose `feed` returns the verdict as soon as there is one, and whose `finish` ends the audio.

        Raises:
            UnknownSpeakerError: `name` is not enrolled.
        """
        digits = None if prompt is None else parse_prompt(prompt)
        entry, audio = self._read_entry(name), LiveAudio(sample_rate, max_seconds, encoding)

        def run_and_commit(task: AnalysisTask) -> TaskResult:
            outcome = self.run_task(entry, task, fresh=fresh)
            if isinstance(outcome, Verdict):
                self._commit_verdict(entry, outcome)
            return outcome

        def add_to_history(samples: FloatArray) -> None:
            with contextlib.suppress(SpeakerChangedError):  # the verdict stands, and there is no history to extend
                self.check_unchanged(entry)
                self._cache.get_replay_detector(entry).add_recording(samples)

        decoder = self.create_decoder(entry, audio, far=validate_far(far), prompt=digits)
        monitor_decoder = self.create_monitor(entry, sample_rate, encoding) if monitor else None
        return Stream(decoder, run_and_commit, add_to_history if fresh else None, monitor_decoder)

    def create_monitor(self, entry: ProfileEntry, sample_rate: float, encoding: str | None) -> MonitorDecoder:
        """Return a decoder that detects a speaker change. `run_task` executes its tasks."""
        audio = LiveAudio(sample_rate, MAX_MONITOR_SECONDS, encoding)
        return MonitorDecoder(audio, self.store.get_model(entry.metadata.model).calibration, entry.info.name)

    def create_decoder(self, entry: ProfileEntry, audio: LiveAudio, *, far: float, prompt: str | None) -> StreamDecoder:
        """Return a decoder that buffers `audio` and schedules analysis tasks, which `run_task` executes."""
        model = self.store.get_model(entry.metadata.model)
        decoder: StreamDecoder
        if prompt is None:
            decoder = VoiceDecoder(audio, model.calibration, far)
        else:
            decoder = PromptDecoder(audio, model.calibration.compute_threshold(far), prompt)
        decoder.site_calibration = model.site_calibration
        return decoder

    def run_task(self, entry: ProfileEntry, task: AnalysisTask, *, fresh: bool = False) -> TaskResult:
        """Execute a decoder's `task`, in any process. Call `check_unchanged` before acting on an acceptance."""
        claim = self._cache.get_claim(entry, with_digits=getattr(task, "prompt", None) is not None, fresh=fresh)
        if claim.model.hash != entry.metadata.model:  # the decoder has the previous model's scores and thresholds
            raise create_changed_error(entry.info.name)
        with parallel.limit_blas_threads():
            return task.run(claim)

    def check_unchanged(self, entry: ProfileEntry) -> None:
        """Raise `SpeakerChangedError` if the profile was deleted or replaced since `entry` was read."""
        self._cache.check_unchanged(entry)

    def identify(
        self,
        audio: Audio,
        *,
        far: float = DEFAULT_FAR,
        top: int = 5,
        sample_rate: float | None = None,
        channel: int | None = None,
        max_seconds: float = MAX_SECONDS,
    ) -> Identification:
        """Find which enrolled speaker, if any, speaks in `audio`.

        Args:
            audio, sample_rate, channel, max_seconds: See `Verifier`.
            far: The target rate at which an unenrolled speaker matches any profile. The threshold is that of `verify`
                at `far` divided by the number of speakers.
            top: The number of speakers to rank.

        Returns:
            The ranking, and the best speaker if their score reaches the threshold.

        Raises:
            UnknownSpeakerError: The store has no speakers.
            AudioError: `audio` cannot be decoded, or exceeds `max_seconds`.
        """
        if top < 1:
            raise InputError(f"`top` must be at least 1, not {top}")
        self._check_model()
        index = self._cache.get_gallery_index()
        if not index.entries:
            raise UnknownSpeakerError(f"no speaker is enrolled in {self.store}")
        samples = DecodeOptions(sample_rate, channel, max_seconds).load(audio)
        match_watchlist = watchlist.match_utterance if (watchlist := self._cache.get_watchlist()) else None
        with parallel.limit_blas_threads():
            identification = pipeline.identify_waveform(
                index.galleries, samples, validate_far(far), top, match_watchlist
            )
        if identification.speaker:
            self.check_unchanged(index.entries[identification.speaker])
            self.store.record_use(filter(None, [self.store.find_metadata(identification.speaker)]))
        return identification

    def embed(
        self,
        audio: Audio,
        *,
        sample_rate: float | None = None,
        channel: int | None = None,
        max_seconds: float = MAX_SECONDS,
    ) -> FloatArray:
        """Compute the speaker embedding of `audio`.

        Args:
            audio, sample_rate, channel, max_seconds: See `Verifier`.

        Returns:
            A unit-length vector of shape (dimensions,). The dot product of two embeddings is their cosine similarity.

        Raises:
            AudioError: `audio` cannot be decoded, or has too little speech.
            ModelError: The model has no speaker encoder.
        """
        embedding = embed_waveform(self.model, DecodeOptions(sample_rate, channel, max_seconds).load(audio))
        if isinstance(embedding, str):
            raise AudioError(f"{describe_audio(audio)}: {embedding}")
        return embedding

    def score(
        self,
        trials: Iterable[tuple[str, Clip | PathLike]],
        *,
        far: float = DEFAULT_FAR,
        prompts: Mapping[Clip, str] | None = None,
        channel: int | None = None,
        scheduler: str | None = None,
    ) -> list[Verdict]:
        """Verify a list of trials in parallel, decoding each recording once.

        Args:
            trials: (claimed speaker, recording path) pairs.
            far, channel: See `Verifier`.
            prompts: The digits that each recording must contain.
            scheduler: The address of a Dask scheduler. By default, all local cores are used.

        Returns:
            A verdict for each of `trials`, in the same order.

        Raises:
            UnknownSpeakerError: A claimed speaker is not enrolled.
            AudioError: A recording cannot be decoded.
        """
        self._check_model()
        return score_trials(self._cache, trials, far=far, prompts=prompts, channel=channel, scheduler=scheduler)

    def speakers(self) -> list[SpeakerInfo]:
        """Return the metadata of all profiles, sorted by name, ignoring case."""
        return sorted((entry.info for entry in self.store.list_entries()), key=lambda info: info.sort_key)

    def show(self, name: str) -> SpeakerInfo:
        """Return the metadata of the profile of `name`. Raises `UnknownSpeakerError` if there is none."""
        return self.store.read_info(normalize_name(name))

    def needs_upgrade(self, name: str) -> bool:
        """Return whether the profile of `name` is on an outdated model, from which `upgrade` would move it."""
        return self.show(name).model_hash in find_outdated_models(self.store)

    def list_watchlist_entries(self, watchlist: str | None = None) -> list[SpeakerInfo]:
        """Return the metadata of the entries of `watchlist`, or of all watchlists, sorted by watchlist and name."""
        return self.store.list_watchlist_entries(normalize_watchlist(watchlist))

    def delete(self, name: str, *, watchlist: str | None = None) -> None:
        """Erase the speaker `name`, or that entry of `watchlist`. Raises `UnknownSpeakerError` if there is none."""
        self.store.delete_profile(build_profile_key(normalize_name(name), normalize_watchlist(watchlist)))

    def opt_out(self, name: str) -> bool:
        """Erase the profile of `name`, and block its enrollment, import and restore until `lift_opt_out`.

        Returns:
            Whether there was a profile. A name that is not enrolled is blocked too.

        Raises:
            StoreError: The store does not exist.
        """
        return self.store.opt_out(normalize_name(name))

    def lift_opt_out(self, name: str) -> bool:
        """Allow `name` to be enrolled again. Return False if it had not opted out."""
        return self.store.lift_opt_out(normalize_name(name))

    def find_opt_out(self, name: str) -> str | None:
        """Return the time at which `name` opted out, in ISO 8601, or None."""
        seconds = self.store.find_opt_out_time(normalize_name(name))
        return None if seconds is None else format_timestamp(seconds)

    def list_audit_entries(
        self,
        name: str | None = None,
        *,
        action: str | None = None,
        outcome: audit.Outcome | None = None,
        code: str | None = None,
        key_name: str | None = None,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        limit: int = audit.DEFAULT_LIMIT,
        before: int | None = None,
    ) -> list[audit.AuditEntry]:
        """Return the service's decisions, refusals and changes, newest first. Calls of this class are not logged.

        Args:
            name: Only this speaker's entries, including those of their replaced profiles.
            action, outcome, code, key_name: Only entries with this value in the field of the same name.
            since, until: The inclusive start and exclusive end. Strings are ISO 8601, and UTC is the default zone.
            limit: The maximum number of entries, up to 10,000.
            before: Only entries with a lower `number`. Pass the last one's to get the next page.

        Raises:
            UnknownSpeakerError: `name` is not enrolled.
            InputError: A filter or `limit` is invalid.
        """
        return audit.list_audit_entries(
            self.store,
            name,
            action=action,
            outcome=outcome,
            code=code,
            key_name=key_name,
            since=since,
            until=until,
            limit=limit,
            before=before,
        )

    def export_profiles(self, file: PathLike, names: Iterable[str] | None = None) -> list[str]:
        """Write profiles and their models to a new file, which is itself a store.

        Args:
            file: The path to write.
            names: The speakers to export. The default is all, and the watchlist entries.

        Returns:
            The names of the exported speakers.

        Raises:
            PartialTransferError: Some profiles are damaged. The others were exported.
        """
        from speakerver.store import transfer

        return transfer.export_profiles(
            self.store, Path(file), None if names is None else list(map(normalize_name, names))
        )

    def import_profiles(self, file: PathLike, *, replace: bool = False, allow_voice_only: bool = False) -> list[str]:
        """Add the profiles of an exported file to the store, in one transaction.

        Args:
            file: A file that `export_profiles` wrote.
            replace: Overwrite the profiles of speakers who are already enrolled.
            allow_voice_only: Allow a profile without digits to replace one that is verified by challenge.

        Returns:
            The names of the imported speakers.

        Raises:
            SpeakerExistsError: A speaker is already enrolled, and `replace` is not set. Nothing was imported.
            PartialTransferError: Some profiles are damaged, or their speakers have opted out. The others were imported.
        """
        from speakerver.store import transfer

        return transfer.import_profiles(self.store, Path(file), replace=replace, allow_voice_only=allow_voice_only)

    def _create_context(
        self, watchlist: str | None, consent: str | None, consent_time: datetime | str | None
    ) -> EnrollmentContext:
        return EnrollmentContext(
            normalize_watchlist(watchlist), create_consent(consent, consent_time), DuplicateDetector(self._cache)
        )

    def _commit_verdict(self, entry: ProfileEntry, verdict: Verdict) -> None:
        if verdict.accepted:
            self.check_unchanged(entry)
            self.store.record_use([entry.metadata])

    def _read_entry(self, name: str) -> ProfileEntry:
        self._check_model()
        return self.store.read_entry(normalize_name(name))

    def _check_model(self) -> None:
        if self._requested_model:
            self.model  # noqa: B018 - raises `ModelError` if the store does not have the requested model
