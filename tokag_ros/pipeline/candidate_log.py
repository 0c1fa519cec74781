"""Records why each candidate of a request was accepted or rejected, for `--explain`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tokag_ros.core.result import Candidate
from tokag_ros.models.detections import BoxXyxy
from tokag_ros.pipeline.types import InstanceCrop


class CandidateLog:
    """A candidate is identified by the name that was searched for and by its box."""

    def __init__(self) -> None:
        self._candidates: dict[tuple[str, BoxXyxy], Candidate] = {}

    def record_outcome(self, name: str, instances: Iterable[InstanceCrop], rejection: str) -> None:
        """Set the latest outcome of `instances`. An empty `rejection` means accepted."""
        for instance in instances:
            box_xyxy = tuple(map(float, instance.box_xyxy))
            candidate = Candidate(name, box_xyxy, float(instance.presence_logit), rejection)
            self._candidates[name, box_xyxy] = candidate

    def record_filter(
        self,
        name: str,
        before: Sequence[InstanceCrop],
        after: Sequence[InstanceCrop],
        rejection: str,
    ) -> None:
        """Reject the instances that are in `before` and not in `after`."""
        kept_boxes = {instance.box_xyxy for instance in after}
        dropped = (instance for instance in before if instance.box_xyxy not in kept_boxes)
        self.record_outcome(name, dropped, rejection)

    def list_candidates(self) -> tuple[Candidate, ...]:
        """Return the accepted candidates and then the others, each by descending presence."""
        candidates = self._candidates.values()
        return tuple(sorted(candidates, key=lambda x: (bool(x.rejection), -x.presence_logit)))
