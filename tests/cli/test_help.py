"""Help and completion."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from modeldrop.cli import app
from modeldrop.cli.commands import COMMANDS
from rigs.fleet import clean_environment

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_no_python_types(command, capsys):
    assert app.run([command, "--help"]) == 0
    text = capsys.readouterr().out
    assert text.startswith(f"Usage: modeldrop {command} [OPTIONS]")
    assert not re.search(r"<\w.*>|list\[|\{\w+\.*\}|\.{6}|\b(str|int|float|Path)\b  ", text)


def test_overview_is_grouped_by_task_and_loads_no_command():
    line = [sys.executable, "-X", "importtime", "-m", "modeldrop", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert re.search(r"\nDeploy models:\n  push +Sign", done.stdout)
    assert set(COMMANDS) <= set(done.stdout.split())
    assert "typer" in done.stderr and "pydantic" not in done.stderr


def test_bash_completes_commands_options_and_choices():
    script = """
    eval "$(_MODELDROP_COMPLETE=source_bash modeldrop)"
    for line in 'modeldrop rol' 'modeldrop push --max-l' 'modeldrop push --wait a'; do
        COMP_WORDS=($line) && COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        $(complete -p modeldrop | grep -o '_modeldrop[a-z_]*') modeldrop && echo "${COMPREPLY[@]}"
    done
    """
    environment = clean_environment() | {"PATH": PATH}
    said = subprocess.check_output(["bash", "--norc", "-c", script], env=environment, text=True)
    assert said.splitlines() == ["rollout rollback", "--max-latency-ms", "active"]
