"""What is made of a model's last hidden states."""

from treefold.models.readouts._balancing import BalancingLoss, is_usual_balancing
from treefold.models.readouts._logprobs import REPLAYED, Finish, LogProbs
from treefold.models.readouts._readout import Project, Reading, Readout, diverted, hidden_states
from treefold.models.readouts._scores import Scores, scatter
from treefold.models.readouts._tail import Tail

__all__ = [
    "REPLAYED",
    "BalancingLoss",
    "Finish",
    "LogProbs",
    "Project",
    "Reading",
    "Readout",
    "Scores",
    "Tail",
    "diverted",
    "hidden_states",
    "is_usual_balancing",
    "scatter",
]
