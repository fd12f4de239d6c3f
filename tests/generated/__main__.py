import pprint
import sys

from tests.generated import generate

pprint.pp(generate(int(sys.argv[1])), width=120)
