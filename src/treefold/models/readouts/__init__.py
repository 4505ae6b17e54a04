"""What is made of a model's last hidden states."""

from treefold.models.readouts._balancing import BalancingLoss, is_usual_balancing
from treefold.models.readouts._logprobs import LogProbs
from treefold.models.readouts._readout import Project, Reading, Readout, diverted, hidden_states
from treefold.models.readouts._scores import Scores, scatter

__all__ = [
    "BalancingLoss",
    "LogProbs",
    "Project",
    "Reading",
    "Readout",
    "Scores",
    "diverted",
    "hidden_states",
    "is_usual_balancing",
    "scatter",
]
