"""Exact `evaluation` and exact `epochs` for transformers' Trainer."""

from gatherlib.integrations.transformers.epochs import ExactEpochs
from gatherlib.integrations.transformers.evaluation import ExactEvaluation, Seq2SeqTrainer, Trainer

__all__ = ["ExactEpochs", "ExactEvaluation", "Seq2SeqTrainer", "Trainer"]
