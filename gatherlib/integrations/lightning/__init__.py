"""Lightning's Trainer, with exact validation, test and predict.

`trainer` has the class. It wraps each evaluation `loader`, and hooks into Lightning's loops for
`evaluating` and `predicting`. `logs` keeps what `self.log` is given in the steps, and `epoch_end`
checks what it is given after them. `reachable` finds what the user's code keeps by itself, and
`belongings` takes a filler out of that.
"""

from gatherlib.integrations.lightning.trainer import Trainer

__all__ = ["Trainer"]
