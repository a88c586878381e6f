"""A run's curves as TensorBoard events. Each save adds a file, since stores cannot append."""

import time
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from raynas.store.folder import Folder

Point = tuple[str, int, float]  # a curve's name, a step and a value


def write_events(folder: Folder, points: Iterable[Point]) -> None:
    with TemporaryDirectory() as scratch:
        writer = EventsWriter(f"{scratch}/events")
        for name, step, value in points:
            writer.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
        writer.close()
        [file] = Path(scratch).iterdir()
        folder.write(f"tensorboard/events.out.tfevents.{time.time():.6f}", file.read_bytes())
