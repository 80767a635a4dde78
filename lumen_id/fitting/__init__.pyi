from ._advice import advise as advise
from ._compare import compare as compare
from ._fit import fit as fit
from ._predict import predict as predict
from ._validate import validate as validate
