"""The variable by which ms-swift caps the frames of a video."""

from __future__ import annotations

from swiftguard.core import FrameControl
from swiftguard.frameworks.bindings import Binding
from swiftguard.frameworks.command.arguments import whole_number
from swiftguard.frameworks.command.invocation import Invocation
from swiftguard.frameworks.ms_swift.pixels import model_variables, write_model_variables


class Frames:
    def __init__(self, invocation: Invocation, control: FrameControl | None) -> None:
        self.control = control
        self._cap = whole_number(model_variables(invocation).get(control.name)) if control else None

    def bind(self) -> Binding:
        control = self.control
        if control is None:
            return Binding(None, why_fixed="no cap on frames is known for this model")

        def write(draft: Invocation, cap: int | None) -> None:
            if cap:  # none leaves it as typed, since a journal from before this knob has none
                write_model_variables(draft, {control.name: cap}, control.name)

        return Binding(self._cap, control.name if self._cap else "the model's default", write)
