"""Every message arrives as it was sent, whatever fields it gains."""

import dataclasses
import enum
import itertools
import json
import typing
from collections.abc import Mapping

import pytest

from swiftguard.run.channel import Channel as SupervisorsEnd
from swiftguard.runtime.attach.channel import Channel as ProbesEnd
from swiftguard.runtime.shared import protocol
from swiftguard.runtime.shared.protocol import Attached, Envelope, Message, Progress, read, write

KINDS = Message.__subclasses__()


def example(kind, numbers):
    """A value of that type with no field at its default."""
    origin, arguments, number = typing.get_origin(kind), typing.get_args(kind), next(numbers)
    if dataclasses.is_dataclass(kind):
        return kind(**{name: example(hint, numbers) for name, hint in typing.get_type_hints(kind).items()})
    if isinstance(kind, enum.EnumMeta):
        return list(kind)[-1]
    if origin is typing.Union:
        return example(arguments[0], numbers)
    if origin is tuple:
        return tuple(example(item, numbers) for item in (arguments[:1] * 2 if ... in arguments else arguments))
    if origin is Mapping:
        return {example(arguments[0], numbers): example(arguments[1], numbers)}
    return {int: number, float: number / 3, bool: True, str: f"línea\n\udcff{number}", typing.Any: [None, number]}[kind]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_it_round_trips_in_both_directions(kind, tmp_path, monkeypatch):
    message = example(kind, itertools.count(2))
    assert read(write(Envelope(message, 1, 9, 4))) == Envelope(message, 1, 9, 4)
    monkeypatch.setenv("RANK", "3")
    supervisor, probe = SupervisorsEnd(tmp_path), ProbesEnd(str(tmp_path))
    supervisor.send(message)
    assert probe.receive() == message
    probe.send(message)
    supervisor.listen()
    if kind is Progress:
        assert supervisor.progress == message.text
    else:
        assert supervisor.events(kind, request=1, rank=3) == [message]


def test_a_message_of_another_version_is_passed_over():
    assert read(json.dumps({**json.loads(write(Envelope(Attached(1)))), "format": protocol.FORMAT + 1})) is None


def test_half_a_line_waits_for_its_end_and_ranks_come_in_order(tmp_path):
    channel, late = SupervisorsEnd(tmp_path), write(Envelope(Attached(2), rank=2)) + "\n"
    (tmp_path / "events-a").write_text(write(Envelope(Attached(10), rank=10)) + "\n" + late[:20])
    channel.listen()
    assert channel.events(Attached) == [Attached(10)]
    with (tmp_path / "events-a").open("a") as file:
        file.write(late[20:])
    channel.listen()
    assert channel.events(Attached) == [Attached(2), Attached(10)]
