"""The labelled states that surrogates are fitted on."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from whyrl.core.episode import Episodes
from whyrl.core.errors import InputError
from whyrl.runners.simulator import Simulator
from whyrl.surrogates.surrogate import Decisions, Surrogate
from whyrl.surrogates.teacher import Teacher, collect_decisions


@dataclass
class DistillationDataset:
    """The labelled data that every surrogate is fitted on. Creating it queries the agent.

    Attributes:
        training: The episodes to fit on.
        validation: The episodes on which a surrogate selects its size, if any.
        simulator: The agent's simulator, or None if there are only logs.
        extra_label_count: The number of noisy copies of recorded states that the agent labels.
        random_state: The seed of the noise.
        notes: Notes for the report.
        recorded: The decisions in `training`.
        teacher: The agent as an oracle, or None if it cannot label states outside an episode.
        extra: The decisions that `teacher` labelled.
    """

    training: Episodes
    validation: Episodes | None
    simulator: Simulator | None
    extra_label_count: int
    random_state: int
    notes: list[str] = field(default_factory=list)
    recorded: Decisions = field(init=False)
    teacher: Teacher | None = field(init=False, default=None)
    extra: Decisions | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.recorded = collect_decisions(self.training)
        if self.simulator is None:
            return
        teacher = Teacher.create_if_consistent(self.simulator, self.recorded)
        if teacher is None:
            self._add_no_teacher_note("the agent does not repeat its recorded actions from the state alone")
            return
        rng = np.random.default_rng(self.random_state)
        try:
            self.extra = teacher.label_noisy_copies(self.recorded, self.extra_label_count, rng)
        except InputError as error:
            self._add_no_teacher_note(f"labelling others failed ({error})")
        else:
            self.teacher = teacher

    def add_dagger_labels(self, student: Surrogate, seeds: list[int]) -> None:
        """Fit `student`, and add the agent's labels for the states that it visits: one round of DAgger."""
        if self.teacher:
            corrections = self.teacher.label_visited_states(self.fit_surrogate(student), seeds)
            self.extra = corrections.concatenate(self.extra)

    def fit_surrogate[S: Surrogate](self, surrogate: S) -> S:
        """Fit `surrogate` in place, and return it."""
        return surrogate.fit(
            *self.recorded,
            validation=self._validation_decisions,
            extra=self.extra,
            space=self.training.observation,
            oracle=self.teacher,
        )

    @cached_property
    def _validation_decisions(self) -> Decisions | None:
        return collect_decisions(self.validation) if self.validation else None

    def _add_no_teacher_note(self, reason: str) -> None:
        self.notes.append(f"BET learned from the recorded steps alone, because {reason}.")
