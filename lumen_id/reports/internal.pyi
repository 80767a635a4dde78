from ._life_text import life_summary as life_summary
from ._life_text import life_table as life_table
from ._life_text import order_words as order_words
from ._score_text import score_summary as score_summary
from ._score_text import score_tables as score_tables
