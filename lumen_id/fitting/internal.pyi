from ._validation._predict import predict_run as predict_run
from ._validation._validate import WHITE as WHITE
