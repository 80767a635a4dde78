from ._metrics import true_values as true_values
from ._result import figure_text as figure_text
