"""The exception hierarchy. Each message is one line that names the invalid argument, file or speaker."""


class SpeakerverError(Exception):
    """The base class of all errors that speakerver raises intentionally."""


class InputError(SpeakerverError, ValueError):
    """An argument, list or directory is invalid."""


class OptedOutError(InputError):
    """The speaker has opted out, so the name cannot be enrolled until the opt-out is lifted."""

    @classmethod
    def from_name(cls, name: str) -> OptedOutError:
        return cls(f"{name!r} has opted out, and cannot be enrolled until the opt-out is lifted")


class AudioError(SpeakerverError):
    """A recording is missing or cannot be decoded."""


class LimitError(AudioError):
    """A recording exceeds the maximum size or duration."""


class ModelError(SpeakerverError):
    """A model or encoder cannot be loaded, or does not match the store's."""


class StoreError(SpeakerverError):
    """A store cannot be opened, read or written."""


class DamagedProfileError(StoreError):
    """One profile fails its checksum. The store's other profiles remain usable."""


class PartialTransferError(DamagedProfileError):
    """An export or import copied the profiles in `names`, and skipped the damaged ones that `faults` describe."""

    def __init__(self, names: list[str], faults: list[str]) -> None:
        super().__init__(names, faults)
        self.names, self.faults = names, faults

    def __str__(self) -> str:
        return f"{len(self.faults)} skipped, {len(self.names)} copied: {'; '.join(self.faults)}"


class UnknownSpeakerError(SpeakerverError, LookupError):
    """No speaker is enrolled under the given name."""


class SpeakerChangedError(SpeakerverError):
    """The profile was deleted or replaced during the operation."""


class SpeakerExistsError(SpeakerverError):
    """The name is already enrolled, and neither `add` nor `replace` is set."""


class DivergenceError(SpeakerverError, ArithmeticError):
    """Training produced weights that are not finite."""
