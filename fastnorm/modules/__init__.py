"""The layers. Pickled models name these classes by their files, so a class must stay importable
from the file that first held it."""
