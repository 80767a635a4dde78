from ._engine_knowledge import engine_briefing as engine_briefing
from ._evaluate import evaluate as evaluate
from ._metrics import episode_metrics as episode_metrics
from ._oracle import OracleMpc as OracleMpc
from ._result import Evaluation as Evaluation
from ._start_up_knowledge import start_up_briefing as start_up_briefing
