# The public names. Type checkers read this file, and so does lazy_loader at run time.

from .errors import Error as Error
from .evaluation.decomposition import decompose as decompose
from .execution.remote.model import RemoteModel as RemoteModel
from .experiments.amplify.again import amplify_from as amplify_from
from .experiments.amplify.amplification import amplify as amplify
from .experiments.compare.comparison import compare as compare
from .experiments.rerun.repeating import rerun as rerun
from .experiments.results import Results as Results
from .experiments.results import load_run as load_run
from .methods.scores import neuron_scores as neuron_scores
from .methods.search.grid import Cell as Cell
from .methods.search.grid import grid_search as grid_search
from .predict.predictor import Prediction as Prediction
from .runtime.engine import Completion as Completion
from .runtime.engine import Engine as Engine
from .runtime.interventions.mask import Mask as Mask
from .runtime.interventions.patches import Cut as Cut
from .runtime.interventions.patches import Patch as Patch
from .runtime.likelihood import Likelihood as Likelihood
from .scoring.parsing.labels import Reading as Reading
from .tasks.loading import load_task as load_task
from .tasks.task import Example as Example
from .tasks.task import Task as Task

__version__: str
