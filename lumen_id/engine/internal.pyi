from ._campaigns._campaign import PLANTS as PLANTS
from ._campaigns._files import read_recipe as read_recipe
from ._plant._methane import write_table as write_table
