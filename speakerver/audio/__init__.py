"""Decode files, bytes, arrays and streams to mono waveforms at `SAMPLE_RATE`."""

SAMPLE_RATE = 16_000

SAMPLE_RATE_RANGE = (6_000, 384_000)
MAX_SECONDS = 3 * 3600
MAX_BYTES = 8 << 30
MAX_CHANNELS = 8
MAX_MERGED_CHANNELS = 32  # of all tracks of a container
MAX_STREAM_SECONDS = 60  # the default maximum duration of a stream

RAW_ENCODINGS = {"s16le": "PCM_16", "mulaw": "ULAW", "alaw": "ALAW"}  # FFmpeg's format name to libsndfile's subtype

# The libsndfile subtype and sample rate of headerless telephony files, by Asterisk's and SoX's extensions.
SOUNDFILE_RAW_FORMATS = {
    **dict.fromkeys((".ulaw", ".mulaw", ".ul", ".ulw", ".mu"), ("ULAW", 8000)),
    **dict.fromkeys((".alaw", ".al", ".alw"), ("ALAW", 8000)),
    **{f".sln{kilohertz}": ("PCM_16", 1000 * kilohertz) for kilohertz in (12, 16, 24, 32, 48, 96, 192)},
    ".sln": ("PCM_16", 8000),
    ".sln44": ("PCM_16", 44_100),
    ".gsm": ("GSM610", 8000),
    ".vox": ("VOX_ADPCM", 8000),
}
# FFmpeg's demuxer and its options for those that libsndfile cannot read. Asterisk packs G.726 as RFC 3551 does.
FFMPEG_RAW_FORMATS: dict[str, tuple[str, dict[str, str]]] = {
    ".g722": ("g722", {}),
    ".g729": ("g729", {}),
    **{f".g726-{8 * bits}": ("g726le", {"code_size": str(bits)}) for bits in (2, 3, 4, 5)},
}
HEADERLESS_FORMATS = SOUNDFILE_RAW_FORMATS | FFMPEG_RAW_FORMATS
