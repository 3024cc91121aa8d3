"""The families that Pentode runs. Each fills in a `Family`, and has no layers of its own."""

from pentode.runtime.models.families.bart import BART
from pentode.runtime.models.families.m2m_100 import M2M_100
from pentode.runtime.models.families.marian import MARIAN
from pentode.runtime.models.families.mbart import MBART
from pentode.runtime.models.families.pegasus import PEGASUS
from pentode.runtime.models.families.t5 import T5

FAMILIES = T5, BART, MBART, MARIAN, M2M_100, PEGASUS
