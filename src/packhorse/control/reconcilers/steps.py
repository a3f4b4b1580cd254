"""What reconciling a job calls for."""

from msgspec import Struct

from packhorse.model.attempt import Assignment, StopCause


class Steps(Struct):
    stop: list[tuple[Assignment, StopCause]] = []
    place: list[int] = []
    # Each of these is a part of `place`.
    on_fallback: list[int] = []  # they get the last good version
    keep_place: list[int] = []  # they have given up their room for their own sake, and are served first
    after_exit: list[int] = []  # they must not start until their old attempt has ended
    swap: list[Assignment] = []  # to be updated where they stand, if the verifier agrees
    in_transition: bool = False
    stuck: bool = False  # it could replace a task, if only there were room
    hopeful: bool = False  # its surge has had to wait, and now has room, unless another job takes that first
    review_at_s: float | None = None  # when time alone will change what it calls for
