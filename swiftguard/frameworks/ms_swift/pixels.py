"""The variables and flags by which ms-swift caps the size of an image, and the frames of a video."""

from __future__ import annotations

import json
import re

from swiftguard.core import FrameControl, PixelControl
from swiftguard.families import FAMILIES, OTHER, PIXELS, QWEN2, QWEN3, QWEN_FRAMES, TOKENS, Family
from swiftguard.frameworks.bindings import Binding
from swiftguard.frameworks.command.arguments import whole_number
from swiftguard.frameworks.command.installation import Version
from swiftguard.frameworks.command.invocation import SHAPING_VARIABLE, Invocation
from swiftguard.frameworks.pitfalls import misspelt_variables

VIDEO_TOKENS_DEFAULT, VIDEO_TOKENS_LEAST = 768, 128
TOKEN_VARIABLES_SINCE = (3, 9)
PIXELS_CONVERTED_SINCE = (3, 10, 1)
_UNKNOWN = "unknown: its name does not say whether the model takes images. In a run, the trainer says"
_VARIABLES = tuple(dict.fromkeys(family.variable for family in FAMILIES if family.variable))
_VIDEO_VARIABLES = tuple(dict.fromkeys(family.video_variable for family in FAMILIES if family.video_variable))
CAP_VARIABLES = (*_VARIABLES, *_VIDEO_VARIABLES, QWEN_FRAMES.name)

# A name made of these words alone is meant to size images or videos, as other trainers' settings do.
_VISUAL_WORD = r"IMAGES?|IMG|VIDEOS?|PIXELS?|FRAMES?|FPS|TILES?|PATCH(?:ES)?|SLICES?|CROPS?|VISION|VISUAL"
_SIZING_WORD = r"MAX|MIN|NUMS?|TOKENS?|RESOLUTION|SIZE|MAXLEN|LEN|LENGTH|TOTAL|DYNAMIC|LIMIT"
_SIZING_NAME = re.compile(rf"(?i)(?=.*(?:{_VISUAL_WORD}))(?:(?:{_VISUAL_WORD}|{_SIZING_WORD})(?:_|$))+")
_OF_ONE_MODEL = ("IMAGE_SIZE", "IMG_SIZE", "NUM_CROPS")  # DeepSeek's and Phi's templates read them


def _model_variables(invocation: Invocation) -> dict[str, str]:
    """ms-swift puts --model_kwargs into the environment."""
    kwargs = invocation.arguments.mapping("model_kwargs")
    return invocation.variables() | {key.upper(): str(value) for key, value in kwargs.items()}


def _write_model_variables(draft: Invocation, values: dict[str, int], main: str) -> None:
    kwargs = draft.arguments.mapping("model_kwargs")
    in_kwargs = {key: values[key.upper()] for key in kwargs if key.upper() in values}
    if in_kwargs:
        draft.arguments.set("model_kwargs", json.dumps(kwargs | in_kwargs, ensure_ascii=False))
    for variable, value in values.items():
        if variable == main or variable not in map(str.upper, in_kwargs):
            draft.set_variable(variable, str(value))


def bind_frames(invocation: Invocation, control: FrameControl | None) -> Binding:
    if control is None:
        return Binding(None, why_fixed="no cap on frames is known for this model")

    def write(draft: Invocation, cap: int | None) -> None:
        if cap:  # none leaves it as typed, since a journal from before this knob has none
            _write_model_variables(draft, {control.name: cap}, control.name)

    typed = whole_number(_model_variables(invocation).get(control.name))
    return Binding(typed, control.name if typed else "the model's default", write)


class Pixels:
    """The caps that one command sets, and the control that changes them."""

    def __init__(self, invocation: Invocation, family: Family | None, swift: Version, utils: Version | None) -> None:
        self._arguments = invocation.arguments
        self._flag = "max_pixels" if swift >= (3,) else "rescale_image"
        self._kwargs = self._arguments.mapping("model_kwargs")
        self._environment = invocation.variables()
        self._variables = _model_variables(invocation)
        self._is_identified = family not in (None, OTHER)
        if not self._is_identified:
            family = self._family_of_typed_variable() or family
        self._family = family or OTHER
        self._obeyed = self._obeyed_variables(swift, utils)
        self._variable = next(filter(self._variables.get, self._obeyed), None)

        caps = self._caps()
        self._cap = min((cap for _, cap in caps), default=None)
        self._origin = next((name for name, cap in caps if cap == self._cap), "the model's default")
        self.multimodal = family is not None or bool(caps)
        self.control = self._control() if self.multimodal else None
        self.warnings = self._warnings(caps)

    def bind(self, *, is_known: bool) -> Binding:
        """`is_known`: more than the model's name has been seen."""
        reason = "gives every image the same number of tokens" if self.multimodal else "takes no images"
        why_fixed = None if self.control else f"the model {reason}" if is_known or self.multimodal else _UNKNOWN
        return Binding(self._cap, self._origin, self._write, (self._flag,), why_fixed)

    def _write(self, draft: Invocation, cap: int | None) -> None:
        family = self._family
        cap = cap or family.default
        if cap is None:
            draft.arguments.remove(self._flag)
            return
        name = self.control.name if self.control else f"--{self._flag}"
        typed_flag = self._flag_cap()
        # ms-swift stores its flags with each checkpoint, but not its variables.
        if name.startswith("--") or family.obeys_flag or (typed_flag and typed_flag < cap):
            draft.arguments.set(self._flag, cap)
        if name.startswith("--"):
            return
        values = {variable: self._count(variable, cap) for variable in (name, self._variable) if variable}
        if family.qwen_utils or name == PIXELS:
            values |= self._followers(name, cap)
        _write_model_variables(draft, values, name)

    def _family_of_typed_variable(self) -> Family | None:
        if self._variables.get(PIXELS):
            return Family("this model", "", PIXELS, qwen_utils=True)
        return QWEN3 if self._variables.get(TOKENS) else None

    def _obeyed_variables(self, swift: Version, utils: Version | None) -> tuple[str, ...]:
        """The strongest first."""
        if self._family is QWEN3:
            return (TOKENS, PIXELS) if swift >= PIXELS_CONVERTED_SINCE else (TOKENS,)
        if self._family.qwen_utils and swift >= TOKEN_VARIABLES_SINCE and (utils is None or utils >= (0, 0, 14)):
            return (TOKENS, PIXELS)
        return (self._family.variable,) if self._family.variable else ()

    def _unit(self, variable: str) -> int:
        return 1 if variable.endswith("PIXELS") else self._family.step

    def _count(self, variable: str, cap: int) -> int:
        return max(1, cap // self._unit(variable))

    def _pixels(self, variable: str) -> int | None:
        count = whole_number(self._variables.get(variable))
        return count * self._unit(variable) if count and count > 0 else None

    def _flag_cap(self) -> int | None:
        cap = self._arguments.integer(self._flag, minimum=None)
        return cap if cap and cap > 0 else None

    def _caps(self) -> list[tuple[str, int]]:
        caps = []
        if name := self._variable:
            if cap := self._pixels(name):
                caps.append((f"{name.lower()} in --model_kwargs" if self._in_kwargs(name) else name, cap))
            else:
                self._arguments.problems.append(f"{name} is {self._variables[name]!r}, which is not a whole number")
        if self._family.obeys_flag and (cap := self._flag_cap()):
            caps.append((self._arguments.origin(self._flag), cap))
        return caps

    def _in_kwargs(self, variable: str) -> bool:
        return variable in map(str.upper, self._kwargs)

    def _control(self) -> PixelControl | None:
        family = self._family
        name = PIXELS if PIXELS in self._obeyed and self._variables.get(PIXELS) else family.variable
        if name is None and not family.obeys_flag:
            return None
        return PixelControl(name or f"--{self._flag}", family.pixels_per_token, family.step, family.default)

    def _followers(self, name: str, cap: int) -> dict[str, int]:
        """The minimum, which may not exceed the cap, and video's cap, which may not fall below its own minimum."""
        step = self._family.step
        values = {
            variable: self._count(variable, cap)
            for variable in ("MIN_PIXELS", "IMAGE_MIN_TOKEN_NUM")
            if (self._pixels(variable) or 0) > cap
        }
        least = self._pixels("VIDEO_MIN_TOKEN_NUM") or self._pixels("VIDEO_MIN_PIXELS") or VIDEO_TOKENS_LEAST * step
        video_cap = max(cap, least)
        videos = {variable: self._pixels(variable) for variable in ("VIDEO_MAX_PIXELS", "VIDEO_MAX_TOKEN_NUM")}
        if not any(videos.values()) and self._family in (QWEN2, QWEN3):
            videos["VIDEO_MAX_PIXELS" if name == PIXELS else "VIDEO_MAX_TOKEN_NUM"] = VIDEO_TOKENS_DEFAULT * step
        for variable, current in videos.items():
            if current and current > video_cap:
                values[variable] = self._count(variable, video_cap)
        return values

    def _warnings(self, caps: list[tuple[str, int]]) -> list[str]:
        warnings = []
        instead = f" Use {self.control.name}." if self.control else ""
        for name in filter(self._variables.get, _VARIABLES):
            if name in self._obeyed and name != self._variable:
                warnings.append(f"{name} has no effect: {self._variable} overrides it.")
            elif name not in self._obeyed and (name in (PIXELS, TOKENS) or self._is_identified):
                warnings.append(f"{name} has no effect on {self._family.title} with these versions.{instead}")
            elif self._environment.get(name, self._variables[name]) != self._variables[name]:
                warnings.append(f"{name} has no effect: {name.lower()} in --model_kwargs overrides it.")
        warnings += [f"{name} has no effect on {self._family.title}." for name in self._video_variables_of_others()]
        warnings += [f"{name} is set, but ms-swift does not read it.{self._meant_by(name)}" for name in self._foreign()]
        if not self._family.obeys_flag and self._flag_cap():
            warnings.append(f"--{self._flag} does not set the image size of {self._family.title}.{instead}")
        warnings += [f"{name} has no effect: {self._origin} is smaller." for name, cap in caps if cap != self._cap]
        return warnings

    def _video_variables_of_others(self) -> list[str]:
        if not self._is_identified or self._family.qwen_utils:
            return []
        names = (*_VIDEO_VARIABLES, QWEN_FRAMES.name)
        return [name for name in names if self._variables.get(name) and name != self._family.video_variable]

    def _foreign(self) -> list[str]:
        """A script may keep a number in a variable of its own, to pass it on under the right name."""
        passed_on = {self._variables.get(name) for name in CAP_VARIABLES} | {self._arguments.text(self._flag)}
        return [
            name
            for name, value in self._variables.items()
            if _SIZING_NAME.fullmatch(name) and value[:1].isdigit() and value not in passed_on
            if not (SHAPING_VARIABLE.fullmatch(name) or name in _OF_ONE_MODEL)
            if not misspelt_variables({name: value}, CAP_VARIABLES)  # which has its own warning
        ]

    def _meant_by(self, name: str) -> str:
        if re.search("(?i)VIDEO|FRAME|FPS", name):
            meant = (
                f"{QWEN_FRAMES.name}, FPS or {self._family.video_variable}" if self._family in (QWEN2, QWEN3) else None
            )
        else:
            meant = self.control.name if self.control else None
        return f" Use {meant}." if meant else ""
