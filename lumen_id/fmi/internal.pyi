from ._campaign import campaign_runs as campaign_runs
from ._campaign import write_campaign as write_campaign
from ._loop import FmuEnv as FmuEnv
from ._recipe import Recipe as Recipe
from ._recipe import RecipeOption as RecipeOption
from ._recipe import load_recipe as load_recipe
