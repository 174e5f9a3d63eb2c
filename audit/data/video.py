"""Recordings, through PyAV: the moments to draw, and the frame at each. One frame is in memory at a time."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from audit.data.decoded import Decoded, check_size

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer
    from av.video.plane import VideoPlane

DEFAULT_EVERY = 1.0
MAX_HOURS = 12
MAX_BYTES = 200 * 10**9
SEEK_BEYOND = 5.0
"""Seconds. A nearer frame is reached by decoding on."""
# A playlist under a video's name would make FFmpeg open other files, or the network.
_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": "asf,avi,flv,h264,hevc,jpeg_pipe,m4v,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,mxf,nut,ogg,ser,"
    "yuv4mpegpipe",
}


class Track(NamedTuple):
    """A recording's stream of pictures."""

    stream: int
    is_timed: bool
    """Its frames state their times. Otherwise they are counted from the start."""
    first: int
    """The first frame's stamp. A stamp is a time in ticks, or a count."""
    tick: float
    """In seconds."""
    is_one_of_several: bool
    """`--channel` chose it, and so does not choose among its colours."""


@dataclass(frozen=True)
class Moment:
    track: Track
    stamp: int

    @property
    def seconds(self) -> float:
        return round((self.stamp - self.track.first) * self.track.tick, 3)


def list_moments(path: Path, every: float, channel: int | str | None) -> tuple[list[Moment], str | None]:
    """The first frame of each `every` seconds, and why the end is missing, if it is. Nothing is decoded.

    `channel` chooses among several streams. Raises `ValueError` or FFmpeg's errors.
    """
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{size:,} bytes are over the limit of {MAX_BYTES:,} for a recording")
    with _opened(path) as container:
        stream, several = _chosen_stream(container, channel)
        check_size(stream.cctx.width, stream.cctx.height)
        stated = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else None
        stated = stated or (container.duration or 0) / 1e6 * (len(container.streams) == 1)
        _check_length(stated)
        packets = [(p.pts, p.is_keyframe) for p in _packets(container, stream) if p.size and not p.is_discard]
        period = 1 / float(stream.guessed_rate or stream.average_rate or 25)
        # AVI stores no times, and FFmpeg's guesses are wrong where frames are stored out of order.
        reordered = container.format.name == "avi" and stream.cctx.has_b_frames
        if not packets:
            raise ValueError("it has no frames")
        if reordered or any(stamp is None for stamp, _ in packets):
            stamps, track = list(range(len(packets))), Track(stream.index, False, 0, period, several)
        else:
            stamps = sorted({stamp for stamp, _ in packets if stamp is not None})
            if container.format.name == "mpegts":  # A capture can begin between two key frames.
                start = next((stamp for stamp, is_key in packets if is_key), None) or stamps[0]
                stamps = [stamp for stamp in stamps if stamp >= start]
            track = Track(stream.index, True, stamps[0], float(stream.time_base or period), several)
        stated = max(stated, stream.frames * period if container.format.name == "avi" else 0)
    _check_length(length := Moment(track, stamps[-1]).seconds + period)
    drawn: dict[int, int] = {}
    for stamp in stamps:
        # Stamps are rounded, often to milliseconds.
        drawn.setdefault(math.floor(((stamp - track.first) * track.tick + 0.001) / every), stamp)
    is_cut = stated - track.first * track.tick > 1.05 * length + max(1, 2 * length / len(stamps))
    missing = f"it is cut short: its frames end at {length:.0f} s of {stated:.0f} s" if is_cut else None
    return [Moment(track, stamp) for stamp in drawn.values()], missing


def _check_length(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise ValueError(f"{seconds / 3600:.1f} hours are over the limit of {MAX_HOURS} for a recording; cut it up")


def _chosen_stream(container: InputContainer, channel: int | str | None) -> tuple[VideoStream, bool]:
    """The stream, and whether there were several."""
    from av.stream import Disposition

    streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    if not streams:
        raise ValueError("it has no video stream")
    if len(streams) == 1:
        return streams[0], False
    if not isinstance(channel, int) or channel > len(streams):
        listed = "; ".join(f"{n} is {s.cctx.width} x {s.cctx.height}" for n, s in enumerate(streams, 1))
        raise ValueError(f"it has {len(streams)} video streams ({listed}); give the thermal one as --channel N")
    return streams[channel - 1], True


@contextmanager
def _opened(path: Path) -> Iterator[InputContainer]:
    import av

    try:
        container = av.open(f"file:{path.absolute()}", "r", container_options=_OPTIONS)
    except av.FFmpegError as error:
        raise ValueError(f"it is a video that cannot be opened ({error.strerror})") from error
    with container:
        yield container


def _packets(container: InputContainer, stream: VideoStream) -> Iterator[Packet]:
    import av

    # What lies beyond a damaged part is found missing.
    with suppress(av.FFmpegError):
        yield from container.demux(stream)


def frames_from(path: Path, track: Track, stamp: int | None = None) -> Iterator[tuple[int, VideoFrame]]:
    """Each frame that can be decoded, with its stamp: from the key frame before `stamp`, or from the start."""
    import av

    with _opened(path) as container:
        stream = next(each for each in container.streams.video if each.index == track.stream)
        if track.is_timed and stamp is not None and stamp > track.first:
            with suppress(av.FFmpegError):  # Without an index, it is read from the start.
                container.seek(stamp, stream=stream)
        count = 0
        for packet in _packets(container, stream):
            try:
                frames = stream.decode(packet)
            except av.FFmpegError:
                if not track.is_timed:
                    return
                continue
            for frame in frames:
                if (own := frame.pts if track.is_timed else count) is not None:
                    yield own, frame
                count += 1


class _Position(threading.local):
    """Where this thread's last frame was, so that frames which are read in order are decoded once."""

    recording: object = None
    stamp = 0
    frames: Iterator[tuple[int, VideoFrame]] = iter(())


_position = _Position()


def decode_moment(path: Path, moment: Moment) -> Decoded:
    track, stamp = moment.track, moment.stamp
    recording = (path, path.stat().st_mtime_ns, track)
    ahead = (stamp - _position.stamp) * track.tick
    can_go_on = _position.recording == recording and ahead > 0 and (ahead < SEEK_BEYOND or not track.is_timed)
    # Some containers seek only roughly, and land after the frame.
    starts = (stamp, stamp - round(4 * SEEK_BEYOND / track.tick), None)
    _position.recording = None
    for frames in (*[_position.frames] * can_go_on, *(frames_from(path, track, start) for start in starts)):
        found, frame = next(((own, frame) for own, frame in frames if own >= stamp), (None, None))
        if found == stamp and frame:
            _position.recording, _position.stamp, _position.frames = recording, stamp, frames
            if frame.is_corrupt or frame.decode_error_flags:
                break
            return Decoded(np.rot90(_values(frame), round(frame.rotation / 90)))
    raise ValueError("this frame of the recording is damaged")


def _values(frame: VideoFrame) -> np.ndarray:
    """With more than 8 bits and no colour, the stored values themselves."""
    check_size(frame.width, frame.height)
    form = frame.format
    components, bits = form.components, form.components[0].bits
    has_alpha = any(component.is_alpha for component in components) and not form.has_palette
    if (counts := packed_counts(frame)) is not None:
        return counts
    if bits > 8 and form.is_rgb:
        return frame.to_ndarray(format="rgba64le" if has_alpha else "rgb48le")
    if bits > 8 and len(components) == len(frame.planes):
        kind = ("<", ">")[form.is_big_endian] + ("f4" if bits == 32 else "u2")
        luma, *chroma = (_plane(plane, kind) for plane in frame.planes)
        if all(np.ptp(plane) <= 2**bits / 100 for plane in chroma):
            return luma
    return frame.to_ndarray(format="rgba" if has_alpha else "rgb24")


def packed_counts(frame: VideoFrame) -> np.ndarray | None:
    """The sensor's 16-bit counts, if a recorder has stored them under the name of a colour format of two bytes."""
    if frame.format.name not in ("rgb555le", "yuyv422"):
        return None
    words = _plane(frame.planes[0], "<u2")
    if frame.format.name == "rgb555le":  # What an uncompressed AVI of 16 bits is taken for.
        return words
    # A picture's two chroma bytes agree only where it is gray, at 128. The high bytes of counts agree everywhere.
    high = (words >> 8).astype(np.int16)
    return words if (abs(np.diff(high)) <= 1).mean() > 0.9 and abs(np.median(high) - 128) > 8 else None


def _plane(plane: VideoPlane, kind: str) -> np.ndarray:
    size, step = np.dtype(kind).itemsize, abs(plane.line_size)
    rows = np.ndarray((plane.height, plane.width), kind, memoryview(plane), 0, (step, size))
    return (rows if plane.line_size > 0 else rows[::-1]).copy()
