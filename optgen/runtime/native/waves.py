from optgen.plan.waves import Batch as Batch
from optgen.plan.waves import Waves as Waves
