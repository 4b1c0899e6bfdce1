"""The scripts in examples/."""

from support.runs import ROOT

EXAMPLES = ROOT / "examples"


def recipe(megalith, name, **variables):
    """Runs that script as `megalith` runs the program."""
    script = type(megalith)(megalith.folder)
    script.program = str(EXAMPLES / name / "run")
    script.variables = {"MEGALITH": megalith.program, "OMP_NUM_THREADS": "1"}
    script.variables |= {variable: str(value) for variable, value in variables.items()}
    return script
