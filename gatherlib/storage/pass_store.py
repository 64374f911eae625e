"""The folder of one pass over a loader, which is resumed batch by batch."""

from typing import Any

from gatherlib.errors import ArgumentError, GatherError
from gatherlib.loading.loader import PreparedLoader
from gatherlib.loading.resume import Resume
from gatherlib.loading.sources import fingerprint, random_state, samplers
from gatherlib.passes.record import Pass
from gatherlib.passes.step import Step
from gatherlib.payload.padding import Padding
from gatherlib.storage import scan
from gatherlib.storage.folder import OpenFolder


class PassStore(OpenFolder):
    def __init__(
        self, loader: PreparedLoader[Any], folder: Any, key: str | None, padding: Padding
    ) -> None:
        if loader.options.split_last and loader.group.size > 1:
            raise ArgumentError(
                "With split_last=True the batches depend on the number of ranks, so they cannot be "
                "resumed. Leave it out: a Collector and Sums are exact without it."
            )
        self._loader, self._token = loader, object()
        super().__init__(loader.group, folder, key, padding, _describe(loader))
        stored = self._stored_run
        self._samples = stored.samples if stored else None
        if loader.options.check_data and samplers.is_indexed(loader.original):
            with self.closing_on_failure():
                self._samples = scan.check_samples(
                    loader.group, self.path, stored, loader.original, loader.sharded
                )
        # With sharded data each rank has its own random numbers, which are not stored.
        states = random_state.from_text(stored.random) if stored and not loader.sharded else []
        self.done = self._stored.done
        """The fingerprint of each batch that any rank has stored, by its place."""
        self._resume = Resume(states, stored=self.done, asked_by=(self._token,))

    def ask_for_the_next_pass(self) -> None:
        """Make it skip the stored batches, as far as the loader's other folders have them too."""
        others = self._loader.next_resume
        self._loader.next_resume = self._resume.together_with(others) if others else self._resume

    def has(self, step: Step) -> bool:
        self._attach(step.origin)
        if self.done.get(step.place, step.fingerprint) != step.fingerprint:
            raise GatherError(
                f"{self.path} holds results of other batches: batch {step.place} has other "
                "samples. Use the same loader, or another folder."
            )
        return step.place in self.done

    def finish(self, record: Pass, batches: int) -> None:
        if self.close.alive:
            self._attach(record)
            self._metadata.update(batches)
            self.close()

    def _is_abandoned(self) -> bool:
        loop, asked = self._loader.log.latest_loop, self._loader.next_resume
        return bool(loop and loop.has_ended) and not (asked and self._token in asked.asked_by)

    def _attach(self, record: Pass) -> None:
        if self._token not in getattr(record.resume, "asked_by", ()):
            raise GatherError(
                "A Collector or Sums with a folder serves the next loop. Create it just before."
            )
        if self._metadata.record is None:
            self._describe_run(random_state.to_text(record.random_at_start), self._samples)
            self._metadata.record = record


def _describe(loader: PreparedLoader[Any]) -> str:
    if loader.sharded:
        return f"data sharded over {loader.group.size} ranks"
    if samplers.is_indexed(loader.original):
        return fingerprint.describe(loader.dataset)
    return "a stream"
