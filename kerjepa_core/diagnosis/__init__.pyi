from .report import Diagnosis as Diagnosis
from .report import diagnose as diagnose
