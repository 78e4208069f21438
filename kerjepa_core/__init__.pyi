from . import normality as normality
from .diagnosis import diagnose as diagnose
from .training.config import Config as Config
from .training.loop import train as train
