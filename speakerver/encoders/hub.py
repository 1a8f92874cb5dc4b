"""Load a pretrained encoder's ONNX file from a path or from the Hugging Face hub."""

import posixpath
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from speakerver.errors import ModelError

if TYPE_CHECKING:
    import onnx
    from google.protobuf.message import Message

HUB_PREFIX = "hf:"


def resolve_encoder_file(source: str) -> Path:
    """Return the local path of `source`, which is a path or hf:OWNER/REPO/FILE."""
    if not source.startswith(HUB_PREFIX):
        return Path(source).expanduser()
    parts = source.removeprefix(HUB_PREFIX).split("/", 2)
    if len(parts) < 3:
        raise ModelError(f"{source}: expected hf:OWNER/REPO/FILE")
    repository, name = "/".join(parts[:2]), parts[2]
    file = download_file(repository, name)
    locations = sorted(set(_find_external_locations(read_onnx(file, load_external_data=False))))
    if not locations:
        return file
    from huggingface_hub import cached_assets_path

    # The hub's cache holds symbolic links, which ONNX refuses as external data.
    directory = cached_assets_path("speakerver", repository)
    for location in locations:
        if (path := PureWindowsPath(location)).anchor or ".." in path.parts:  # this parses both separators
            raise ModelError(f"{source}: its external weights {location!r} are outside its directory")
        download_file(repository, posixpath.normpath(posixpath.join(posixpath.dirname(name), location)), directory)
    return download_file(repository, name, directory)


def _find_external_locations(message: Message) -> Iterator[str]:
    """Yield the relative path of each external tensor in `message`, including those of subgraphs and attributes."""
    import onnx

    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _find_external_locations(child)


def download_file(repository: str, name: str, directory: Path | None = None) -> Path:
    """Return the file in `directory` or the hub's cache, downloading it first, with a progress bar, if necessary."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, local_dir=directory))
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(
            f"cannot download {name} from the Hugging Face repository {repository} ({cause}); "
            "download it manually and pass its path as `encoder`"
        ) from error


def read_onnx(file: Path, *, load_external_data: bool = True) -> onnx.ModelProto:
    """Return the ONNX model in `file`, by default with the weights that are stored as external data."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return onnx.load(file, "protobuf", load_external_data)
    except OSError as error:
        raise ModelError(f"{error.filename or file}: {error.strerror}") from error
    except DecodeError as error:
        raise ModelError(f"{file}: not an ONNX file, or a truncated one") from error
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ModelError(f"{file}: cannot read its external weights from another file: {error}") from error
