"""Random agent trees and workflows, for tests of a promise about any agent.

    case = generate(seed)          # plain data: it can be printed, edited, and sent to another process
    app = build(case)              # an ADK App
    options = run_options(case)    # what its turns need

`python -m tests.generated SEED` prints a case.
"""

from tests.generated.building import answer, build, run_options
from tests.generated.cases import contested, features_of, generate, parts_of
from tests.generated.work import Observer

__all__ = ["Observer", "answer", "build", "contested", "features_of", "generate", "parts_of", "run_options"]
