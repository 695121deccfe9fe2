"""Holds `ringwright schema` to the examples and the manual: python tests/schema.py RINGWRIGHT"""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import yaml

ROOT = Path(__file__).parent.parent
MISTAKES = [
    "{}",
    "cluster: { nodez: 2 }",
    "{ cluster: {}, workload: [ all_gather: { op: sum } ] }",
    "{ cluster: {}, workload: [ repeat: { steps: [ all_reduse: {} ] } ] }",
    "{ cluster: {}, faults: [ kill: { factor: 2 } ] }",
]

schema = json.loads(subprocess.check_output([sys.argv[1], "schema"]))
jsonschema.Draft7Validator.check_schema(schema)
validator = jsonschema.Draft7Validator(schema)
texts = [path.read_text() for path in ROOT.glob("scenarios/examples/*.yaml")]
for page in ROOT.glob("docs/*.md"):
    texts += re.findall(r"```yaml\n(cluster:.*?)```", page.read_text(), re.DOTALL)
texts += re.findall(r'EVERY_STEP: &str = "(.*?)";', (ROOT / "tests/cli.rs").read_text(), re.DOTALL)
assert len(texts) > 15
for text in texts:
    validator.validate(yaml.safe_load(text))
for text in MISTAKES:
    assert not validator.is_valid(yaml.safe_load(text)), text
print(f"{len(texts)} scenarios fit the schema, and {len(MISTAKES)} mistakes do not")
